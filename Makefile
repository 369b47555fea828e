BIN := .venv/bin
UNIT := tests/core tests/plugin tests/tuner tests/sidecar tests/operator tests/cli

.PHONY: help demo demo-local test lint unit integration vllm e2e e2e-on-cluster generate image venv
.NOTPARALLEL:

help: ## List these tasks
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' Makefile

demo: ## Tune and correct a real vLLM on a private cluster, or on yours with CONTEXT=kind-kind
	@hack/demo/run.sh "$$CONTEXT" "$$REGISTRY"

demo-local: ## The same with no cluster and no root
	@hack/demo/run.sh --local

test: lint unit integration vllm e2e ## Everything below, down to e2e

lint: venv ## ruff, strict mypy and the import contracts
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

unit: venv ## The unit tests, in under a minute
	$(BIN)/pytest -q $(UNIT)

integration: venv ## Whole commands against a simulated server, the chart, the wheel, and the report in a browser
	@hack/browser.sh
	PATH="$$(hack/cluster/tools.sh):$$PATH" $(BIN)/pytest -q tests/integration tests/browser

vllm: venv ## The plugin, tune and serve against real vLLM 0.31 and 0.35 on the CPU
	@hack/cpu-vllm/install.sh 0.35.0
	@hack/cpu-vllm/install.sh 0.31.0
	$(BIN)/pytest -v --durations=5 tests/vllm

e2e: venv ## The operator on a real cluster with real vLLM (needs root)
	hack/cluster/with.sh $(MAKE) e2e-on-cluster

# Real vLLM needs both cores, and its story restarts the API server. The other tests mostly wait, so they overlap.
e2e-on-cluster:
	$(BIN)/pytest -v --durations=5 tests/e2e/test_real_vllm*.py
	$(BIN)/pytest -v --durations=5 -n 4 --dist=worksteal --ignore-glob='*real_vllm*' tests/e2e

generate: venv ## Rewrite the CRD from the models
	$(BIN)/python -m drafttable_operator.api.crd > crds/drafttables.yaml
	cp crds/drafttables.yaml charts/drafttable/files/crd.yaml

image: ## Build and push the image: make image IMAGE=registry.example.com/drafttable
	@test -n "$$IMAGE" || { echo "name the image: make image IMAGE=registry.example.com/drafttable" >&2; exit 2; }
	docker build -t "$$IMAGE:$(VERSION)" .
	docker push "$$IMAGE:$(VERSION)"

venv:
	@hack/venv.sh

VERSION = $(shell sed -n 's/^appVersion: //p' charts/drafttable/Chart.yaml)
