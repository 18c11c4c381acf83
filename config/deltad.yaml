# The keys are the flags of `deltad --help`. Check a change with `deltad plan --config FILE`.

# A hub name, or a folder that the user deltad can read, outside /home.
model: Qwen/Qwen3.5-0.8B
host: 127.0.0.1
port: 8000

# served-model-name: [qwen, default]
# max-model-len: 32K
# gpu-memory-utilization: 0.9
# default-chat-template-kwargs: {enable_thinking: false}
# api-key-file: /etc/deltad/keys
# shutdown-timeout: 30
# log-format: json
