# Three sources fan out to two sinks. Two of them also pass through two windows, and `direct` takes the light path.
connections:
  broker: { url: "mqtt://127.0.0.1:${PORT}", max_backoff: 200ms }
processors:
  log:    { type: file_in, paths: [input/readings.log] }
  bus:    { type: mqtt_in, connection: broker, topics: [in/bus] }
  direct: { type: mqtt_in, connection: broker, topics: [in/direct] }

  from_log:    { type: parse, from: log, format: json }
  from_bus:    { type: parse, from: bus, format: json }
  from_direct: { type: parse, from: direct, format: json }
  # A broker sends again what a crash left unacknowledged.
  once: { type: dedupe, from: from_bus, key: n, window: 1h, max_keys: 5000 }

  # Each reading of a block has a bit of its own, so the sum of the bits says which ones a window has counted.
  by_arrival:
    type: window
    from: [from_log, once]
    key: [source, block]
    size: 1s
    max_keys: 500
    fields: { arrival_count: count(), bits: sum(bit) }
  by_event:
    type: window
    from: [from_log, once]
    key: source
    time: ts
    size: 20s
    idle: 365d
    fields: { event_count: count(), bits: sum(bit), block: first(block) }

  named:
    type: set
    from: [from_log, once, from_direct, by_arrival, by_event]
    fields: { id: attr.id }
    values: { edition: "SET_EDITION" }
  cloud: { type: mqtt_out, from: named, connection: broker, topic: out, content_type: "SINK_EDITION" }
  file:  { type: file_out, from: named, path: card/live/output/readings, rotate: { size: 256 KiB } }
