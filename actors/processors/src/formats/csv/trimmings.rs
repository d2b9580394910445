//! Rows that people put around the data: notes, units and totals.

use weirgate_core::Text;

use super::layout::is_figure;

const TOTALS: &str = "total|totals|grand total|subtotal|sub total|sub-total|sum|summe|gesamt|gesamtsumme|zwischensumme|\
                      gesamtergebnis|totale|totaal|totalt|total général|sous-total|somme|suma|soma|razem|итого|合计|合計|σ|\
                      average|avg|mean|minimum|maximum|min|max|mittelwert|durchschnitt";
const UNITS: &str = "W Wh VA VAh var varh VAr V A Ah Hz Pa bar psi m m2 m3 g t l L s sec min h d K C F N Nm J rpm ppm ppb \
                     dB dBm lx lux Ohm B bit deg degC degF RH pcs gal lb ft in mph EUR USD GBP CHF UTC TS RN";
const UNIT_SIGNS: [char; 10] = ['%', '°', '²', '³', 'µ', 'Ω', '€', '$', '£', '‰'];
const NO_VALUE: &str =
    "n/a na nan null none nil err error fault fail failed off invalid unknown missing inf ovf timeout";

/// Whether a row's first cell says that it sums up the others.
pub fn is_total(label: &str) -> bool {
    let word = &label[..label.bytes().position(|byte| byte == b'(' || byte == b'[').unwrap_or(label.len())];
    // Nearly every label is ruled out by a digit or by its first letter.
    word.len() <= 20
        && !word.bytes().any(|byte| byte.is_ascii_digit())
        && word.starts_with(|first: char| "tsgzramd".contains(first.to_ascii_lowercase()) || !first.is_ascii())
        && {
            let word: Text = word.trim_end_matches([':', '.', ' ']).chars().flat_map(char::to_lowercase).collect();
            TOTALS.split('|').any(|total| total == word)
        }
}

/// Whether a row is a comment, or has no delimiter and is not the name or time that a short row starts with.
pub fn is_note(first: &str, is_alone: bool) -> bool {
    first.starts_with("# ")
        || (is_alone && !is_figure(first) && (first.contains(' ') || !first.contains(char::is_alphanumeric)))
}

/// `[kWh]`, `(mm)`, `°C`, `m3/h`, `kW`.
pub fn is_unit(cell: &str) -> bool {
    let is_known = |name: &str| UNITS.split(' ').any(|unit| unit == name);
    let is_simple =
        |name: &str| is_known(name) || name.strip_prefix(['k', 'M', 'G', 'm', 'c', 'h', 'u']).is_some_and(is_known);
    let is_bracketed = cell.starts_with(['[', '(']) && cell.ends_with([']', ')']);
    let has_digits = cell.contains(|it: char| it.is_ascii_digit());
    cell.split(['/', ' ']).all(is_simple)
        || (is_bracketed && (!has_digits || cell[1..].starts_with(char::is_alphabetic)))
        || (!has_digits && cell.contains(UNIT_SIGNS) && cell.chars().count() <= 6)
}

pub fn are_units<'a>(mut cells: impl Iterator<Item = &'a str> + Clone) -> bool {
    cells.clone().any(is_unit) && cells.all(|cell| is_unit(cell) || goes_with_units(cell))
}

/// What else a row of units holds: its label, a dash, or a form such as `dd.mm.yyyy`.
pub fn goes_with_units(cell: &str) -> bool {
    let cell = cell.trim_end_matches(':').to_lowercase();
    let is_form = cell.contains(['-', '.', ':', '/']) && cell.chars().all(|it| "ymdhsjt-.:/ ".contains(it));
    is_form || is_no_value(&cell) || ["unit", "units", "einheit", "unité", "unidad", "text"].contains(&cell.as_str())
}

/// What a logger or a spreadsheet writes where it has no number.
pub fn is_no_value(cell: &str) -> bool {
    cell.starts_with('#')
        || !cell.contains(char::is_alphanumeric)
        || NO_VALUE.split(' ').any(|word| word.eq_ignore_ascii_case(cell.trim_end_matches('.')))
}
