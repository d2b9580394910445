# A two-way bridge for Zigbee2MQTT and Tasmota, with their default topics.
#
#   HQ_HOST=broker.example weirgate run configs/zigbee-tasmota.yaml
#
# Upstream, under home/AGENT/DEVICE: `state` (JSON), `power` (ON or OFF) and `online` (true or false), all retained.
# A message to home/AGENT/zigbee/DEVICE/set or home/AGENT/tasmota/DEVICE/set is a command.
# A device's name must be one topic level, and the same name must not be used in both systems.
connections:
  site: { url: "mqtt://127.0.0.1:1883" }
  hq:   { url: "mqtts://${HQ_HOST}" }

processors:
  # Each device has fields of its own, so all are kept, and the usual ones get the same name in both systems.
  zigbee:      { type: mqtt_in, connection: site, topics: ["zigbee2mqtt/{device}"] }
  # An empty message only clears the retained state of a device that was removed.
  zigbee_said: { type: filter, from: zigbee, when: "this != ''" }
  zigbee_json: { type: parse, from: zigbee_said, format: json }
  zigbee_state:
    type: set
    from: zigbee_json
    remove: [linkquality, update]

  tasmota:      { type: mqtt_in, connection: site, topics: ["tele/{device}/SENSOR"] }
  tasmota_json: { type: parse, from: tasmota, format: json }
  tasmota_state:
    type: set
    from: tasmota_json
    fields:
      temperature: this["DS18B20-1"].Temperature | default(DS18B20.Temperature | default(AM2301.Temperature | default(none)))
      power: ENERGY.Power | default(none)
    remove: [Time]

  # Devices repeat themselves. Only a change goes up, and a sign of life each quarter of an hour.
  changed: { type: deadband, from: [zigbee_state, tasmota_state], heartbeat: 15m }
  state:   { type: mqtt_out, from: changed, connection: hq, topic: "home/{{ agent.id }}/{{ attr.device }}/state", retain: true }

  # ON or OFF, as plain text.
  relays: { type: mqtt_in, connection: site, topics: ["stat/{device}/POWER"] }
  power:  { type: mqtt_out, from: relays, connection: hq, topic: "home/{{ agent.id }}/{{ attr.device }}/power", retain: true }

  # `Online` from Tasmota; `{"state":"online"}` from Zigbee2MQTT, or `online` from its older versions.
  presence: { type: mqtt_in, connection: site, topics: ["tele/{device}/LWT", "zigbee2mqtt/{device}/availability"] }
  is_there: { type: set, from: presence, content: "{{ 'online' in this | lower }}" }
  online:   { type: mqtt_out, from: is_there, connection: hq, topic: "home/{{ agent.id }}/{{ attr.device }}/online", retain: true }

  # A command that was retained, or could not be delivered for a minute, is not obeyed.
  zigbee_orders:  { type: mqtt_in, connection: hq, topics: ["home/{{ agent.id }}/zigbee/{device}/set"], retained: never }
  zigbee_set:     { type: mqtt_out, from: zigbee_orders, connection: site, topic: "zigbee2mqtt/{{ attr.device }}/set", max_age: 1m }
  tasmota_orders: { type: mqtt_in, connection: hq, topics: ["home/{{ agent.id }}/tasmota/{device}/set"], retained: never }
  # Any other order is a dead letter.
  known:          { type: route, from: tasmota_orders, routes: { power: "this | trim | upper in ['ON', 'OFF', 'TOGGLE']" } }
  tasmota_set:    { type: mqtt_out, from: known.power, connection: site, topic: "cmnd/{{ attr.device }}/POWER", max_age: 1m }
