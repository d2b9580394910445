# Sends all that the local sensors publish to an upstream agent: compressed, exactly once, and light on the data plan.
# The other end is envelopes-upstream.yaml.
#
#   HQ_HOST=broker.example weirgate run configs/envelopes-gateway.yaml
connections:
  hq: { url: "mqtts://${HQ_HOST}", metered: true }

processors:
  sensors: { type: mqtt_in, url: "mqtt://127.0.0.1:1883", topics: ["sensors/#"] }
  cloud:
    type: mqtt_out
    from: sensors
    connection: hq
    topic: "up/{{ agent.id }}"
    envelope: true
    linger: 10s                     # readings wait this long for others to share an envelope
