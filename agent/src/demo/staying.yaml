# Three pumps. One reading in 500 is garbled, and the uplink is down for 20 seconds of each minute.
processors:
  sensors:
    type: generate
    every: 20ms
    content: >-
      n={{ attr.sequence }} device=pump-{{ attr.sequence % 3 + 1 }}
      temp={{ 18 + attr.sequence % 16 if attr.sequence % 500 else 'ERR' }}
  reading: { type: parse, from: sensors, format: key_value }
  convert: { type: set, from: reading, fields: { temp_f: temp * 9 / 5 + 32 } }
  level:
    type: route
    from: convert
    routes:
      normal: temp <= 30
      hot: temp > 30
  cloud:
    type: mqtt_out
    from: level.normal
    url: "mqtt://UPLINK"
    topic: "up/{{ device }}"
    max_backoff: 500ms
    max_size: 1 MiB
    when_full: hold
  alarms: { type: file_out, from: level.hot, path: alarms.jsonl, rotate: { size: 1 MiB, keep: 1 } }
