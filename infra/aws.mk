# `make package` builds what infra/template.yaml deploys, and `make deploy` deploys it.
# See docs/guides/deploying.md.

STACK ?= towpath
ARCH ?= arm64
# Additional template parameters, as in PARAMETERS='PollMinutes=10 LogRetentionDays=90'.
PARAMETERS ?=

include infra/renderer-versions.env

PACKAGE := target/lambda
GO_ARCH := $(if $(filter x86_64,$(ARCH)),amd64,arm64)
# With the glibc version of Amazon Linux 2023.
RUST_TARGET := $(if $(filter x86_64,$(ARCH)),x86_64,aarch64)-unknown-linux-gnu.2.34

# Go checks each module against its public checksum database, so a version names exact sources.
# It installs for another platform only under GOPATH.
# Go verifies each module against its public checksum database, so a version pins exact sources.
# `go install` writes cross-compiled binaries only under GOPATH.

.PHONY: package package-function package-layer deploy known-arch

package: package-function package-layer

known-arch:
	$(if $(filter arm64 x86_64,$(ARCH)),,$(error ARCH is "$(ARCH)"; give arm64 or x86_64))

package-function: known-arch
	CARGO_TARGET_DIR=$(PACKAGE)/build cargo lambda build --release --locked --no-default-features \
		--bin towpath-lambda --target $(RUST_TARGET) --lambda-dir $(PACKAGE)

package-layer: known-arch
	rm -rf $(PACKAGE)/go/bin $(PACKAGE)/layer
	$(GO_INSTALL) -ldflags '-s -w -X helm.sh/helm/v4/internal/version.version=$(HELM_VERSION)' \
		helm.sh/helm/v4/cmd/helm@$(HELM_VERSION)
	$(GO_INSTALL) -ldflags '-s -w' sigs.k8s.io/kustomize/kustomize/v5@$(KUSTOMIZE_VERSION)
	$(GO_INSTALL) -ldflags '-s -w -X carvel.dev/ytt/pkg/version.Version=$(YTT_VERSION:v%=%)' \
		carvel.dev/ytt/cmd/ytt@$(YTT_VERSION)
	mkdir -p $(PACKAGE)/layer/bin
	find $(PACKAGE)/go/bin -type f -exec cp {} $(PACKAGE)/layer/bin \;

# A parameter that is not given keeps its value, so ADMINS is needed only the first time.
deploy: package
	sam deploy --template-file infra/template.yaml --stack-name $(STACK) --resolve-s3 \
		--s3-prefix $(STACK) --capabilities CAPABILITY_IAM --no-fail-on-empty-changeset \
		--parameter-overrides Architecture=$(ARCH) $(if $(ADMINS),'Admins=$(ADMINS)') $(PARAMETERS)
