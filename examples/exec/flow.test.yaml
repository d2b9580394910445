run_programs: true
tests:
  a reading gets its dew point:
    - send: { temp: 20, humidity: 50 }
    - expect: { show: [{ includes: { dew_point: 9.3 } }] }
  a reading without humidity is a dead letter:
    - send: { temp: 20 }
    - expect: { dead_letters: [{ error: humidity }] }
