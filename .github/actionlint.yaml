self-hosted-runner:
  labels: [hopper, blackwell]
