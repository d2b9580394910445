use weirgate_core::json;

use super::*;

/// Each row as JSON or as its error, with spaces between them.
fn read_with(text: &[u8], options: &Options) -> String {
    let (layout, start) = match Layout::learn(text, true, options) {
        Ok(Some(learnt)) => learnt,
        other => return other.err().unwrap_or_default(),
    };
    let (mut table, mut rest, mut rows) = (Table::new(&layout, options), &text[start..], Vec::new());
    while !rest.is_empty() {
        let row;
        (row, rest) = rest.split_at(table.row_end(rest).unwrap_or(rest.len()));
        let shown = |value| String::from_utf8(json::to_vec(&value)).unwrap();
        rows.extend(table.decode(row).transpose().map(|row| row.map_or_else(|error| error, shown)));
    }
    rows.join(" ")
}

fn read(text: &str) -> String {
    read_with(text.as_bytes(), &Options::default())
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    for text in [
        "id,temp\na,12.5\nb,7\n",
        "id,temp\na,12.5\nb,7",
        "\u{feff}id,temp\r\na,12.5\r\nb,7\r\n",
        "id,temp\ra,12.5\rb,7\r",
        "id;temp\na;12,5\nb;7\n",
        "id\ttemp\na\t12,5\nb\t7\n",
        "id|temp\na|12.5\nb|7\n",
        "\u{feff}sep=;\r\nid;temp\r\na;12,5\r\nb;7\r\n",
        "\"sep=:\"\nid:temp\na:12.5\nb:7\n",
        "Boiler room\nid,temp\na,12.5\nb,7\n",
        "Boiler room;\n;\nid;temp\na;12,5\nb;7\n;\n",
        "Boiler room, March\nPlant 1, north\nid;temp\na;12,5\nb;7\n",
        "Boiler room, March, 2027\n\nid,temp\na,12.5\nb,7\n",
        "\n\nid,temp\n\na,12.5\n , \n   \nb,7\n\n",
        " id , temp \n a ,\t12.5\n \"b\" , 7 \n",
        "\"id\",\"temp\"\n\"a\",\"12,5\"\n\"b\",\"7\"\n",
        "id,temp,,\na,12.5,,\nb,7,,,\n",
        "id,temp\n,°C\na,12.5\nb,7\n",
        "id,temp\n,-\na,12.5\nb,7\n",
        "id;temp\nUnit;[K]\na;12,5\nb;7\n",
        "Exported:,by the night shift\nid,temp\na,12.5\nb,7\n",
        "Exported,2027-01-04\nid,temp\n-,kWh\na,12.5\nb,7\n",
        "Plant,north\n,\nid,temp\na,12.5\nb,7\n",
        "Boiler room, north side, all sensors\nid,temp\na,12.5\nb,7\n",
        "id,temp\na,12.5\nid,temp\nb,7\n",
        "\u{feff}id,temp\n,°C\na,12.5\n\u{feff}id,temp\n,°C\nb,7\n",
        "id,temp\n,Celsius\na,12.5\nb,7\n",
        "id,temp\nUnit,deg C\na,12.5\nb,7\n",
        "id,temp\n[-],[m3/h]\na,12.5\nb,7\n",
        "id,temp\n---,-----\na,12.5\nb,7\n",
        "id,temp\na,012.5\nb,7\n",
    ] {
        assert_eq!(read(text), r#"{"id":"a","temp":12.5} {"id":"b","temp":7}"#, "{text:?}");
    }
}

#[test]
fn notes_above_a_wider_table_are_skipped() {
    assert_eq!(read("Logger;X1;\nSerial;42;\nt;a;b\n1;2;3\n4;5;6\n"), r#"{"t":1,"a":2,"b":3} {"t":4,"a":5,"b":6}"#);
    assert_eq!(read("Sales\nland,2026,2027\nat,1,2\n"), r#"{"land":"at","2026":1,"2027":2}"#);
}

#[test]
fn quoted_cells_keep_delimiters_quotes_padding_and_line_ends() {
    assert_eq!(read("a,b\n\"x,\"\"y\"\"\r\nz\", \" p, q \" \n"), r#"{"a":"x,\"y\"\r\nz","b":" p, q "}"#);
    assert_eq!(read("a,b\n5\" pipe,1\nc,2\n"), r#"{"a":"5\" pipe","b":1} {"a":"c","b":2}"#);
    let long = "x".repeat(5000);
    assert_eq!(read(&format!("a,b\n\"{long}\",1\n")), format!(r#"{{"a":"{long}","b":1}}"#));
}

#[test]
fn empty_and_repeated_headings_get_names_of_their_own() {
    assert_eq!(read(",t,t,t_2\n1,2,3,4\n"), r#"{"column_1":1,"t":2,"t_3":3,"t_2":4}"#);
    assert_eq!(read("a,\n1,2\n"), r#"{"a":1,"column_2":2}"#);
}

#[test]
fn a_short_row_ends_in_nulls_and_a_long_one_is_refused() {
    let rows = read("a,b\n1\n1,2,3\n,4\n");
    assert!(rows.starts_with(r#"{"a":1,"b":null} `3` is beyond the last of the 2 columns"#), "{rows}");
    assert!(rows.ends_with(r#"{"a":null,"b":4}"#), "{rows}");
    assert!(read("a,b\n1,12,5\n2,13,5\n").starts_with("`5` is beyond"));
}

#[test]
fn one_column_needs_no_delimiter() {
    assert_eq!(read("note\nfoo\na;b\nbar\n"), r#"{"note":"foo"} {"note":"a;b"} {"note":"bar"}"#);
    assert!(read("note\nfoo\nbar\nbaz\nx,y\n").starts_with(r#"{"note":"foo"} {"note":"bar"} {"note":"baz"} `y` is"#));
}

#[test]
fn ids_keep_their_zeros_and_digits() {
    assert_eq!(read("a,b\n007,18446744073709551615\n"), r#"{"a":"007","b":18446744073709551615}"#);
    let options = Options { text_fields: vec!["a".into()], ..Options::default() };
    assert_eq!(read_with(b"a,b\n1.10,1.10\n", &options), r#"{"a":"1.10","b":1.1}"#);
}

#[test]
fn a_number_with_two_readings_follows_the_decimal_setting() {
    assert_eq!(read("t;v\n1;12,5\n2;1.234,5\n"), r#"{"t":1,"v":12.5} {"t":2,"v":1234.5}"#);
    assert_eq!(read("t;v\n1;1.234\n"), "in `v`, `1.234` could be 1.234 or 1234; set `decimal` to `point` or `comma`");
    assert_eq!(read("t,v\n1,1.234\n"), r#"{"t":1,"v":1.234}"#);
    let options = Options { decimal: Some(Decimal::Comma), ..Options::default() };
    assert_eq!(read_with(b"t;v\n1,234;1.234\n", &options), r#"{"t":1.234,"v":1234}"#);
}

#[test]
fn what_cannot_be_told_names_the_cause() {
    assert!(read("1,2\n3,4\n").starts_with("line 1 holds only figures"));
    assert!(read("v\n12,5\n13,5\n").starts_with("line 2 holds only figures"));
    assert_eq!(read("a,b\nc,d,e\nf,g,h\n"), "the header could be line 1 or line 2; set `header_line`");
    assert!(read("a,b\n\"x,1\ny,2\n").contains("no closing one"));
    assert!(read("a,b\n\"x,1\n\"y\",2\n").contains("no closing one"));
    assert!(read_with(b"a,b\nM\xfcller,2\n", &Options::default()).contains("not UTF-8"));
    assert!(read_with(b"a,\xb0C\n1,2\n3,4\n", &Options::default()).starts_with("line 1: the text is not UTF-8"));
}

#[test]
fn settings_override_what_would_be_found() {
    let columns = Options { columns: vec!["x".into(), "y".into()], ..Options::default() };
    assert_eq!(read_with(b"1,5;2\n", &columns), r#"{"x":1.5,"y":2}"#);
    assert_eq!(read_with(b"a,b\n1,2\n", &Options { header_line: Some(1), ..columns }), r#"{"x":1,"y":2}"#);
    assert_eq!(
        read_with(b"a,b\nc,d\ne,f\n", &Options { header_line: Some(2), ..Options::default() }),
        r#"{"c":"e","d":"f"}"#
    );
    assert_eq!(read_with(b"v\n12,5\n", &Options { delimiter: Some(b';'), ..Options::default() }), r#"{"v":12.5}"#);
}

#[test]
fn a_growing_file_gives_the_same_layout_wherever_it_is_cut() {
    let text = "\u{feff}Boiler room\r\n\r\nid;\"temp\r\nC\"\r\na;12,5\r\n".as_bytes();
    let whole = Layout::learn(text, false, &Options::default()).unwrap().unwrap();
    assert_eq!(&text[whole.1..], b"a;12,5\r\n");
    for cut in 0..text.len() {
        assert_eq!(Layout::learn(&text[..cut], false, &Options::default()), Ok(None), "{cut}");
    }
    let mut table = Table::new(&whole.0, &Options::default());
    assert_eq!([&b"a;\"b\n"[..], b"a;b\r", b"a;\"b\n\"\r\nc"].map(|text| table.row_end(text)), [None, None, Some(8)]);
}

#[test]
fn a_stored_layout_keeps_its_bytes() {
    let (layout, _) = Layout::learn(b"x;y\n1;2\n", true, &Options::default()).unwrap().unwrap();
    assert_eq!(postcard::to_vec(&layout).unwrap(), b";\x02\x01x\x01y");
}

#[test]
fn a_row_of_totals_is_no_record_unless_it_is_said_to_be() {
    let (text, rows) = ("id;kwh\na;1\nGrand Total:;1,5\n", r#"{"id":"a","kwh":1}"#);
    assert_eq!(
        read(text),
        format!("{rows} `Grand Total:` looks like a row of totals; set `totals` to `skip` or `keep`")
    );
    let with = |totals| read_with(text.as_bytes(), &Options { totals: Some(totals), ..Options::default() });
    assert_eq!(
        [Totals::Skip, Totals::Keep].map(with),
        [rows.into(), format!(r#"{rows} {{"id":"Grand Total:","kwh":1.5}}"#)]
    );
    assert_eq!(read("brand,kind\nTotal,diesel\n"), r#"{"brand":"Total","kind":"diesel"}"#);
}

#[test]
fn a_first_row_without_readings_is_data_and_a_second_row_of_names_is_pointed_out() {
    assert_eq!(read("id,t\na,n/a\nb,7\n"), r#"{"id":"a","t":"n/a"} {"id":"b","t":7}"#);
    assert_eq!(read("id,t\na,open\nb,7\nc,open\n"), r#"{"id":"a","t":"open"} {"id":"b","t":7} {"id":"c","t":"open"}"#);
    assert_eq!(read("Plant,north\nid,t\nb,7\n"), "the header could be line 1 or line 2; set `header_line`");
}

#[test]
fn a_loggers_four_line_header_is_read_wherever_the_file_is_cut() {
    let text = "TOA5,mast,CR1000,123,Std.32\nTIMESTAMP,RECORD,T,RH\nTS,RN,degC,%\n,,Avg,Smp\n08:00,1,21.5,40\n";
    assert_eq!(read(text), r#"{"TIMESTAMP":"08:00","RECORD":1,"T":21.5,"RH":40}"#);
    for cut in 0..text.len() {
        assert_eq!(Layout::learn(&text.as_bytes()[..cut], false, &Options::default()), Ok(None), "{cut}");
    }
}

#[test]
fn the_first_row_of_a_file_without_a_header_is_not_taken_for_one() {
    for text in ["a,21.5,ok\nb,22,ok\n", "2027-01-04 08:00;pump;n/a\n2027-01-04 08:01;pump;2,5\n", "pump,7"] {
        assert_eq!(
            read(text),
            "line 1 looks like data; if it is the header set `header_line`, and otherwise set `columns`"
        );
    }
    assert_eq!(read("time,1,2\n08:00,5,6\n"), r#"{"time":"08:00","1":5,"2":6}"#);
    assert_eq!(read("id,2027-01-04\na,5\n"), r#"{"id":"a","2027-01-04":5}"#);
    let options = Options { header_line: Some(1), ..Options::default() };
    assert_eq!(read_with(b"room,1\nhall,5\n", &options), r#"{"room":"hall","1":5}"#);
}

#[test]
fn a_remark_above_a_table_without_numbers_is_pointed_out() {
    for remark in ["Exported:,Monday", "# logger, north"] {
        let text = format!("{remark}\nid,door\na,open\n");
        assert_eq!(read(&text), "the header could be line 1 or line 2; set `header_line`");
    }
    assert_eq!(read("Id:,Door:\na,open\n"), r#"{"Id:":"a","Door:":"open"}"#);
}

#[test]
fn a_summary_or_a_note_below_the_data_is_no_record() {
    let skipping = Options { totals: Some(Totals::Skip), ..Options::default() };
    for footer in ["Total (kWh),1", "Average,1", "Max.,1", "End of report", "# restarted, twice", "```", "\u{1a}"] {
        let text = format!("id,kwh\na,1\n{footer}\n");
        assert!(read(&text).ends_with("set `totals` to `skip` or `keep`"), "{footer}");
        assert_eq!(read_with(text.as_bytes(), &skipping), r#"{"id":"a","kwh":1}"#);
    }
    assert_eq!(
        read("id,kwh\nTotal yield,1\npump-3\nBoiler room,\n"),
        r#"{"id":"Total yield","kwh":1} {"id":"pump-3","kwh":null} {"id":"Boiler room","kwh":null}"#
    );
}
