# A two-way bridge: telemetry goes up and commands come down, each through a queue on disk.
#
#   HQ_HOST=broker.example weirgate run configs/bridge.yaml
connections:
  site: { url: "mqtt://127.0.0.1:1883" }
  hq:   { url: "mqtts://${HQ_HOST}" }

processors:
  telemetry: { type: mqtt_in, connection: site, topics: ["tele/#"] }
  up:        { type: mqtt_out, from: telemetry, connection: hq, topic: "{{ attr.topic }}", retain: keep }

  commands:  { type: mqtt_in, connection: hq, topics: ["cmd/#"] }
  # A command that could not be delivered for five minutes should no longer be obeyed.
  down:      { type: mqtt_out, from: commands, connection: site, topic: "{{ attr.topic }}", max_age: 5m }
