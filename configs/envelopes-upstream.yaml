# Receives the envelopes of any number of gateways, beside their broker, and keeps a file for each gateway.
#
#   weirgate run configs/envelopes-upstream.yaml
processors:
  # `{gateway}` comes from the topic, so the broker's ACL vouches for it.
  gateways: { type: mqtt_in, url: "mqtt://127.0.0.1:1883", topics: ["up/{gateway}"], envelope: true }
  # `attr.time` and `attr.topic` are those that the reading had on its gateway.
  line:     { type: set, from: gateways, content: "{{ attr.time }} {{ attr.topic }} {{ this }}" }
  store:    { type: file_out, from: line, path: "received/{{ attr.gateway }}.log", rotate: { every: 1d } }
