# A first flow, which needs no broker:  weirgate run configs/first.yaml
# It makes ten readings, keeps the warm ones, adds a field, prints them and ends.
processors:
  sensor:
    type: generate
    every: 100ms
    count: 10                       # without this it runs until Ctrl-C
    content: '{"device": "pump-1", "temp": {{ 15 + attr.sequence }}}'
  reading: { type: parse, from: sensor, format: json }
  warm:    { type: filter, from: reading, when: temp > 20 }
  convert:
    type: set
    from: warm
    fields: { temp_f: (temp * 1.8 + 32) | round(1) }   # worked out for each record
    values: { site: north }                            # taken as written
  show:    { type: stdout, from: convert }
