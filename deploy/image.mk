IMAGE ?= verbatim-gateway
IMAGE_TARGET ?= slim
IMAGE_BUILDER ?= docker
IMAGE_VERSION := $(shell sed -n 's/^appVersion: //p' helm/Chart.yaml)

.PHONY: image image-check cluster-check deploy-files

# Tagged as the chart expects.
image:
	$(IMAGE_BUILDER) build --target $(IMAGE_TARGET) --tag $(IMAGE):$(IMAGE_VERSION)-$(IMAGE_TARGET) $(BUILD_ARGS) .

# Needs root, buildah and debootstrap, but no container engine or image registry.
image-check: install
	deploy/build-without-registry $(IMAGE_TARGET) $(BUILD_ARGS)
	IMAGE_TARGET=$(IMAGE_TARGET) $(BIN)/pytest tests/deploy/check_image.py

# Also needs what .ci/kube-node-up names.
cluster-check: install
	deploy/build-without-registry slim $(BUILD_ARGS)
	.ci/kube-check $(ARGS)

deploy-files: install
	$(BIN)/python -m deploy.generate
