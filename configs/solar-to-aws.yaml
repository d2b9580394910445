# Polls solar inverters on an RS-485 bus, sends what has changed to AWS IoT Core, and takes power limits back.
#
#   AWS_IOT_HOST=xxxx-ats.iot.eu-west-1.amazonaws.com THING_NAME=gw-017 weirgate run configs/solar-to-aws.yaml
#
# To limit inverter 2, publish {"percent": 60} to cmd/AGENT_ID/inverter/2/limit. The result comes on
# dt/AGENT_ID/inverter/2/result. The thing's policy must allow its name as client id, and these topics.
#
# The addresses are SunSpec's models 103 and 123. Where each model starts differs from make to make: check yours with
#   weirgate modbus read /dev/ttyUSB0 40069     # shows 103
#   weirgate modbus read /dev/ttyUSB0 40227     # shows 123
connections:
  inverters: { device: /dev/ttyUSB0, baud: 9600 }
  aws:
    url: "mqtts://${AWS_IOT_HOST}"
    client_id: "${THING_NAME}"
    tls: { cert: device.crt, key: device.key }
    max_in_flight: 100
    session_expiry: 1m              # so that the broker keeps no setpoint through a long outage

processors:
  poll:
    type: modbus_in
    connection: inverters
    every: 10s
    units: [1, 2]
    max_gap: 20                     # SunSpec has no holes, so this is one request for each inverter
    fields:
      volts:  { address: 40079, scale_from: 40082, missing: 0xFFFF }
      watts:  { address: 40083, scale_from: 40084, missing: 0x8000, type: i16 }
      hertz:  { address: 40085, scale_from: 40086, missing: 0xFFFF }
      kwh:    { address: 40093, scale_from: 40095, missing: 0, type: u32, scale: 0.001 }
      status: { address: 40107 }    # 2 sleeping, 4 producing, 5 throttled, 7 fault
  # An inverter that is dark has null in each field, which is sent once and then with each heartbeat.
  changed:
    type: deadband
    from: poll
    key: unit
    fields: { watts: 2%, status: 0 }
    heartbeat: 15m
  stamped: { type: set, from: changed, fields: { time: attr.time, quality: attr.quality } }
  readings:
    type: mqtt_out
    from: stamped
    connection: aws
    topic: "dt/{{ agent.id }}/inverter/{{ unit }}"
    rate_limit: 90                  # AWS takes 100 messages a second on a connection
    when_full: drop_oldest

  commands:
    type: mqtt_in
    connection: aws
    topics: ["cmd/{{ agent.id }}/inverter/{unit}/limit"]
    retained: never
  command: { type: parse, from: commands, format: json }
  setpoint: { type: set, from: command, fields: { limit: this.percent, enable: true } }
  write:
    type: modbus_out
    from: setpoint
    connection: inverters
    unit: attr.unit
    max_age: 2m                     # a limit for a dark inverter is dropped after this, with no result
    when_full: drop_oldest
    write_multiple: true
    fields:
      limit:  { address: 40232, scale_from: 40250, min: 0, max: 100 }
      enable: { address: 40236 }
  taken: { type: set, from: write, content: '{"ok":true,"percent":{{ limit }}}' }
  refused:
    type: set
    from: [command.failure, setpoint.failure, write.failure]
    content: '{"ok":false,"error":{{ attr.error | tojson }}}'
  results:
    type: mqtt_out
    from: [taken, refused]
    connection: aws
    topic: "dt/{{ agent.id }}/inverter/{{ attr.unit }}/result"
    rate_limit: 10
    when_full: drop_oldest          # a full queue of results must not keep a limit from an inverter
