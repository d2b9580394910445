# A cold store's alarm sounds on site, however long the uplink has been down.
#
#   HQ_HOST=broker.example weirgate run configs/local-alarm.yaml
#
# A full queue would hold the sensors back, and the alarm with them. So each queue to the cloud gives up its oldest
# records instead. For the same reason, put `storage: { dead_letters_when_full: drop_oldest }` in agent.yaml.
connections:
  site: { url: "mqtt://127.0.0.1:1883" }
  hq:   { url: "mqtts://${HQ_HOST}" }

processors:
  sensors: { type: mqtt_in, connection: site, topics: ["coldstore/{room}/temp"] }
  reading: { type: parse, from: sensors, format: json }

  # An open door warms a room for a moment, and that is no alarm. A sensor that has gone quiet is one.
  too_warm: { type: alarm, from: reading, key: attr.room, when: temp > 8, clear: temp < 6, hold: 2m, silence: 10m }
  siren:
    type: mqtt_out
    from: too_warm
    connection: site
    topic: "alarms/{{ room }}/{{ cause }}"
    retain: true
    when_full: hold

  # Alarms have a queue of their own, so that readings never push them out.
  cloud_alarms:
    type: mqtt_out
    from: too_warm
    connection: hq
    topic: "plants/{{ agent.id }}/alarms/{{ room }}"
    max_size: 8 MiB
    when_full: drop_oldest
  cloud_readings:
    type: mqtt_out
    from: reading
    connection: hq
    topic: "plants/{{ agent.id }}/temp/{{ attr.room }}"
    max_size: 64 MiB
    when_full: drop_oldest
