# Keeps the head office's PostgreSQL up to date with the orders in a line's MariaDB, through any outage between them.
#
#   HQ_HOST=db.example weirgate run configs/sql-sync.yaml
connections:
  line: { url: "mysql://gateway@127.0.0.1/line", password_file: line.password }
  hq:   { url: "postgres://gateway@${HQ_HOST}/plant", password_file: hq.password, tls: {} }

processors:
  # Give `updated_at` an index. Without `every` this is a job, and each run takes what is new.
  orders: { type: sql_in, connection: line, table: orders, cursor: updated_at, every: 10s }
  tagged: { type: set, from: orders, fields: { site: agent.id } }
  store:  { type: sql_out, from: tagged, connection: hq, table: orders, mode: upsert, key: [site, id] }
