# Each night: copies yesterday's rows from the line's database to a file, packs it, uploads it, deletes old rows, and
# says if any of that failed. To try it by hand:
#
#   export HQ_HOST=hq.example
#   weirgate job submit --dry-run configs/nightly-export.yaml
#   weirgate job run configs/nightly-export.yaml -p day=2027-01-04
connections:
  line: { url: "sqlite://line.db" }

workflows:
  nightly:
    schedule: { cron: "30 2 * * *", time_zone: Europe/Berlin }
    params:
      day: "{{ run.time | add_time('-12h') | strftime('%F', 'Europe/Berlin') }}"
    steps:
      copy:
        type: flow
        processors:
          rows: { type: sql_in, connection: line, query: "SELECT * FROM readings WHERE day = '${params.day}'" }
          file: { type: file_out, from: rows, path: "out/${params.day}.jsonl" }
      found: { type: decision, after: copy, routes: { rows: steps.copy.written > 0 } }
      pack: { type: program, after: found.rows, program: /bin/gzip, args: [-f, "out/{{ params.day }}.jsonl"] }
      upload:
        type: http
        after: pack
        url: "https://${HQ_HOST}/exports"
        method: PUT
        path: "{{ agent.id }}/{{ params.day }}.jsonl.gz"
        file: "out/{{ params.day }}.jsonl.gz"
        retries: 5
        retry_delay: 1m
      tidy: { type: program, after: upload, program: /bin/rm, args: [-f, "out/{{ params.day }}.jsonl.gz"], retries: 1 }
      trim:
        type: sql
        after: [upload, found.otherwise]
        connection: line
        query: DELETE FROM readings WHERE day < date(:day, '-30 days')
        params: { day: "{{ params.day }}" }
        retries: 1
      alarm:
        type: mqtt
        after: failure
        url: "mqtts://${HQ_HOST}"
        topic: "alarms/{{ agent.id }}"
        json: { job: "{{ run.workflow }}", day: "{{ params.day }}", error: "{{ run.error }}" }
        retries: 10
    outputs: { rows: "{{ steps.copy.written }}" }
