id: gw
env: { HQ_HOST: broker.example }
tests:
  a Zigbee device's own fields go up, and a repeat waits for the heartbeat:
    - { from: zigbee, topic: zigbee2mqtt/door, send: { contact: true, battery: null, linkquality: 80 } }
    - { from: zigbee, topic: zigbee2mqtt/door, send: { contact: true, battery: null, linkquality: 76 } }
    - { from: zigbee, topic: zigbee2mqtt/removed, send: "" }
    - expect: { state: [{ topic: home/gw/door/state, content: { contact: true, battery: null } }] }
    - wait: 15m
    - expect: { state: [{ topic: home/gw/door/state }] }

  Tasmota's sensors are found under whichever name they have:
    - from: tasmota
      topic: tele/boiler/SENSOR
      send: { Time: "2027-01-01T00:00:00", DS18B20-1: { Id: 01212F, Temperature: 61.5 }, TempUnit: C }
    - { from: tasmota, topic: tele/plug/SENSOR, send: { ENERGY: { Power: 42 } } }
    - expect:
        state:
          - { topic: home/gw/boiler/state, includes: { temperature: 61.5, power: null } }
          - { topic: home/gw/plug/state, includes: { temperature: null, power: 42 } }

  each way of saying online means the same:
    - { from: presence, topic: tele/plug/LWT, send: Offline }
    - { from: presence, topic: zigbee2mqtt/door/availability, send: { state: online } }
    - { from: presence, topic: zigbee2mqtt/lamp/availability, send: online }
    - expect: { online: [{ content: false }, { content: true }, { content: true }] }

  only a known order reaches a relay:
    - { from: tasmota_orders, topic: home/gw/tasmota/plug/set, send: toggle }
    - { from: tasmota_orders, topic: home/gw/tasmota/plug/set, send: explode }
    - expect:
        tasmota_set: [{ topic: cmnd/plug/POWER, content: toggle }]
        dead_letters: [{ content: explode }]
