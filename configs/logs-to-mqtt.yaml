# Follows Debian's package log, through rotation and restarts, and publishes each change as JSON.
#
#   HQ_HOST=broker.example weirgate run configs/logs-to-mqtt.yaml
processors:
  log: { type: file_in, paths: [/var/log/dpkg.log] }
  # Before `parse`, `this` is the line.
  changes:
    type: filter
    from: log
    when: "(this | split)[2] in ['install', 'upgrade', 'remove']"
  entry:
    type: parse
    from: changes
    format: regex
    pattern: '^(?<time>\S+ \S+) (?<action>\w+) (?<package>\S+) (?<old>\S+) (?<new>\S+)'
    text_fields: [old, new]         # version 1.10 is not the number 1.1
  hq: { type: mqtt_out, from: entry, url: "mqtts://${HQ_HOST}", topic: "logs/{{ agent.id }}/{{ action }}" }
