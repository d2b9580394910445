# Needs the program in this folder. Each run goes on from the last one's total.
processors:
  trips: { type: generate, count: 3, content: "{{ attr.sequence }}" }
  km:    { type: odometer, from: trips, add: this | float }
  line:  { type: set, from: km, content: "{{ attr.total }} km" }
  show:  { type: stdout, from: line }
