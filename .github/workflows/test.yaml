name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - name: Free 25 GB for two vLLM releases and the cluster's images
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/share/swift /usr/local/.ghcup /opt/hostedtoolcache
          sudo docker system prune --all --force
          df -h .
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: make test
        # The test cluster needs root.
        run: |
          sudo git config --system --add safe.directory "$PWD"
          sudo env CI=true make test
      - name: Collect the logs
        if: failure()
        run: |
          mkdir -p "$RUNNER_TEMP/logs"
          for folder in .cache/logs .cache/cluster/state/log; do
            if sudo test -d "$folder"; then sudo cp -r "$folder" "$RUNNER_TEMP/logs/"; fi
          done
          sudo chown -R "$USER" "$RUNNER_TEMP/logs"
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: logs
          path: ${{ runner.temp }}/logs
