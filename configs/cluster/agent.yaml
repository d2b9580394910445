# One of three gateways that stand in for each other. Only `id` differs between them.
id: gw-1
data_dir: /var/lib/weirgate
cluster:
  name: plant-1
  zookeeper: "gw-1:2181,gw-2:2181,gw-3:2181"
  password_file: /etc/weirgate/cluster.password   # the one of `user_weirgate` in jaas.conf
allow: { env: [HQ_HOST] }                          # what a flow that comes from another node may reach
