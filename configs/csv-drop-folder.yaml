# Turns each CSV file that is dropped into inbox/ into JSON lines, and moves it to done/.
# Paths are relative to this file.
#
#   weirgate run configs/csv-drop-folder.yaml
processors:
  inbox: { type: file_in, paths: ["inbox/*.csv"], format: whole, move_to: done }
  # The delimiter and the header are found in each file. A row that cannot be read becomes a dead letter.
  rows:
    type: split
    from: inbox
    format: csv
    # decimal: comma                # says how to read 1.234 and 1,234
  # Exports often overlap: pass each row only once in a week.
  fresh: { type: dedupe, from: rows, key: this, window: 7d }
  out:   { type: file_out, from: fresh, path: out/rows.jsonl }
