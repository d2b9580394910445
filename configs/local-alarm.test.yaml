env: { HQ_HOST: broker.example }
ignore: [cloud_readings, cloud_alarms]
tests:
  an open door is no alarm:
    - { topic: coldstore/fish/temp, send: { temp: 9 } }
    - wait: 90s
    - { topic: coldstore/fish/temp, send: { temp: 5 } }
    - wait: 5m
    - expect: {}

  a warm room sounds the siren until it is well below the limit, across a restart:
    - { topic: coldstore/fish/temp, send: { temp: 9 } }
    - wait: 1m
    - restart: true
    - wait: 1m
    - expect: { siren: [{ topic: alarms/fish/condition, includes: { state: raised, reading: { temp: 9 } } }] }
    - { topic: coldstore/fish/temp, send: { temp: 7 } }
    - expect: {}
    - { topic: coldstore/fish/temp, send: { temp: 5.5 } }
    - expect: { siren: [{ includes: { state: cleared } }] }

  a sensor that goes quiet is an alarm:
    - { topic: coldstore/fish/temp, send: { temp: 4 } }
    - wait: 10m
    - expect: { siren: [{ topic: alarms/fish/silence, includes: { state: raised } }] }
