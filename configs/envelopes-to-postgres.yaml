# Receives the envelopes of any number of gateways, and keeps one row for each reading, such as
# {"at": "2027-01-08T12:00:00Z", "value": 21.5}. The other end is envelopes-gateway.yaml.
#
#   weirgate run configs/envelopes-to-postgres.yaml
processors:
  gateways: { type: mqtt_in, url: "mqtt://127.0.0.1:1883", topics: ["up/{gateway}"], envelope: true }
  reading:  { type: parse, from: gateways, format: json }
  row:      { type: set, from: reading, fields: { gateway: attr.gateway, sensor: attr.topic } }
  store:
    type: sql_out
    from: row
    url: "postgres://weirgate@127.0.0.1/plant"
    password_file: plant.password
    table: readings
    columns: [gateway, sensor, at, value]   # other fields are left out
    mode: upsert                            # a reading that a sensor repeats is still one row
    before: |
      CREATE TABLE IF NOT EXISTS readings (
        gateway text, sensor text, at timestamptz, value float8, PRIMARY KEY (gateway, sensor, at))
