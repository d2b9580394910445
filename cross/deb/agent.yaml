# This device's settings; `weirgate schema --agent` describes them all.
# The service runs flow.yaml in this folder. Variables such as ${HQ_HOST} come from device.env, also in this folder.
data_dir: /var/lib/weirgate
