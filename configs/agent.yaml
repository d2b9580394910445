# What belongs to the device and not to a flow. The file and every key in it are optional.
#
#   weirgate run configs/first.yaml --config configs/agent.yaml --data-dir weirgate-data
id: gw-017                          # `agent.id` in expressions, and a part of MQTT client ids
labels: { region: north }           # `agent.labels.region`
vars: { rated_kw: 50 }              # `vars.rated_kw`
data_dir: /var/lib/weirgate         # queues, positions and dead letters
storage: { max_size: 512 MiB }      # all that the agent may keep there
