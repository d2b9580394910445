processors:
  sensors:
    type: generate
    every: 20ms
    count: READINGS
    content: >-
      n={{ attr.sequence }} device=pump-{{ attr.sequence % 3 + 1 }}
      temp={{ 18 + attr.sequence % 16 / 2 }}
  reading: { type: parse, from: sensors, format: key_value }
  convert: { type: set, from: reading, fields: { temp_f: temp * 9 / 5 + 32 } }
  cloud:
    type: mqtt_out
    from: convert
    url: "mqtt://UPLINK"
    topic: "up/{{ device }}"
    max_backoff: 500ms
