# Takes JSON readings from the broker on this gateway and forwards them over TLS.
# While the uplink is down they wait on disk.
#
#   HQ_HOST=broker.example weirgate run configs/sensors-to-cloud.yaml
connections:
  hq:
    url: "mqtts://${HQ_HOST}"
    # tls: { cert: device.crt, key: device.key }   # if the broker wants a client certificate

processors:
  # `{device}` matches like `+`, and becomes `attr.device`.
  sensors: { type: mqtt_in, url: "mqtt://127.0.0.1:1883", topics: ["sensors/{device}/#"] }
  # What is not JSON becomes a dead letter:  weirgate queue peek dead_letters
  reading: { type: parse, from: sensors, format: json }
  stamped:
    type: set
    from: reading
    fields: { device: attr.device, received: attr.time }
  sorted:
    type: route
    from: stamped
    routes: { alarm: temp > 80 }
  # Each sink has its own queue, and both share one connection.
  alarms:
    type: mqtt_out
    from: sorted.alarm
    connection: hq
    topic: "alarms/{{ agent.id }}/{{ device }}"
    when_full: hold                 # never lose an alarm: hold the sensors back
  readings:
    type: mqtt_out
    from: sorted.unmatched
    connection: hq
    topic: "up/{{ agent.id }}/{{ device }}"
    when_full: drop_oldest          # in a very long outage, old readings give way so that alarms are still taken in
