# Reads a scale that sends its weight several times a second, and publishes each weighing once.
#
#   weirgate run configs/serial-scale.yaml
#
# Its lines look like `ST,+00012.35 kg`: ST is stable, US unstable and OL overloaded. For another scale, change the
# line settings and the pattern. For one that speaks only when asked, add:
#   ask:  { type: generate, every: 500ms, content: Q }
#   send: { type: serial_out, from: ask, connection: scale, delimiter: "\r\n", max_age: 1s }
connections:
  scale: { device: /dev/ttyUSB0, baud: 2400, data_bits: 7, parity: even }

processors:
  lines: { type: serial_in, connection: scale }
  stable: { type: filter, from: lines, when: "this is startingwith('ST')" }
  # A line that was garbled on the wire becomes a dead letter.
  reading:
    type: parse
    from: stable
    format: regex
    pattern: '^ST,(?<weight>[+-]\d+(\.\d+)?) *(?<unit>[a-z]+)$'
    text_fields: [weight]
  number: { type: set, from: reading, fields: { weight: weight | float, time: attr.time } }
  # The empty scale passes here too, so two parcels of the same weight are two weighings.
  settled: { type: deadband, from: number, fields: { weight: 0.02 } }
  loaded: { type: filter, from: settled, when: weight > 0.05 }
  weighings: { type: mqtt_out, from: loaded, url: "mqtt://127.0.0.1:1883", topic: "scales/{{ agent.id }}/weighing" }
