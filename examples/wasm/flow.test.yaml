tests:
  each reading of a frame has its own topic:
    - { send_hex: 01 00d7 02 fffb, topic: radio/attic }
    - expect:
        publish:
          - { topic: temp/attic/1, content: { channel: 1, temp: 21.5 } }
          - { topic: temp/attic/2, content: { channel: 2, temp: -0.5 } }
  a frame that is cut short is a dead letter:
    - { send_hex: 01 00, topic: radio/attic }
    - expect: { dead_letters: [{ error: readings of three bytes }] }
