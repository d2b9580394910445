# One node polls the meter, all three share the sensors, and each sends what it has taken.
connections:
  hq: { url: "mqtts://${HQ_HOST}" }
processors:
  meter:
    type: modbus_in
    url: "modbus://meter.plant:502"
    every: 10s
    fields:
      volts: { address: 0, type: f32 }
  sensors: { type: mqtt_in, url: "mqtt://broker.plant", topics: ["sensors/#"], share: true }
  cloud: { type: mqtt_out, from: [meter, sensors], connection: hq, topic: "up/plant-1" }
