# A Python program adds a field to each reading. In this folder: `weirgate run`, or `weirgate test`.
processors:
  sensor:  { type: generate, count: 3, content: '{"temp": {{ 19 + attr.sequence }}, "humidity": 50}' }
  reading: { type: parse, from: sensor, format: json }
  dew:     { type: exec, from: reading, program: dew_point.py }
  show:    { type: stdout, from: dew }
