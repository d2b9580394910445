# A binary frame becomes a record for each reading in it. In this folder, with clang and lld installed:
#
#   clang --target=wasm32 -O2 -nostdlib -Wl,--no-entry -o decode.wasm decode.c
#   weirgate test
processors:
  frames:   { type: mqtt_in, url: "mqtt://127.0.0.1:1883", topics: ["radio/{sensor}"] }
  readings: { type: wasm, from: frames, module: decode.wasm }
  publish:  { type: mqtt_out, from: readings, url: "mqtt://127.0.0.1:1883", topic: "temp/{{ attr.sensor }}/{{ channel }}" }
