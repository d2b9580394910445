# Sends the site's syslog, an application's log, and each file that is dropped into a folder to NiFi.
# While NiFi is away or full they wait on disk.
#
#   NIFI_HOST=nifi.example weirgate run configs/logs-to-nifi.yaml
#
# In NiFi, give a ListenHTTP processor port 9443 and an SSL context that trusts device.crt. Each record arrives as a
# FlowFile with its attributes. Route on `kind`, and give `weirgate.id` to DetectDuplicate to drop what is resent.
connections:
  nifi:
    url: "https://${NIFI_HOST}:9443/contentListener"
    tls: { ca: nifi-ca.crt, cert: device.crt, key: device.key }

processors:
  syslog: { type: syslog_in, listen: "0.0.0.0:5514" }
  events: { type: set, from: syslog, attributes: { kind: "'syslog'", gateway: agent.id } }

  log: { type: file_in, paths: [/var/log/app/*.log] }
  # NiFi is much faster with one FlowFile of a thousand lines than with a thousand FlowFiles.
  pages: { type: merge, from: log, key: attr.path, count: 1000, age: 10s }
  lines: { type: set, from: pages, attributes: { kind: "'log'", gateway: agent.id } }

  logs: { type: http_out, from: [events, lines], connection: nifi, format: flowfile, gzip: true }

  outbox: { type: file_in, paths: [outbox/*], format: whole, delete: true }
  reports: { type: set, from: outbox, attributes: { kind: "'file'", gateway: agent.id } }
  # A sink of their own, so that no log line waits for a large file.
  files: { type: http_out, from: reports, connection: nifi, format: flowfile }
