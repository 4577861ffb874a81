#!/usr/bin/env bash
# Installs the real programs that `make e2e` and `make bench` run, into $TOWPATH_PEERS, except for
# Chromium. It needs a Debian-like system with micromamba, Node.js 26, Go 1.27 and the Python
# version in .python-version.
set -euo pipefail

root="$(dirname "$0")/../.."
# shellcheck source=infra/renderer-versions.env
source "$root/infra/renderer-versions.env"

# Gitea and OpenTofu have replace directives, which `go install` refuses.
CONDA=(gitea=1.25.5 opentofu=1.11.5 shellcheck)
PYPI=(awscli==1.46.3 boto3==1.45.15 cfn-lint==1.65.0 'moto[server]==5.2.7')
SAM=aws-sam-cli==1.170.0
NPM=(@octokit/graphql-schema@16.0.0 @octokit/webhooks-examples@7.6.1)
SCRIPT_CHECKS=(@eslint/js@10.0.1 eslint@10.17.0 typescript@7.1.2)
GO=(
  "helm.sh/helm/v4/cmd/helm@$HELM_VERSION"
  "sigs.k8s.io/kustomize/kustomize/v5@$KUSTOMIZE_VERSION"
  "carvel.dev/ytt/cmd/ytt@$YTT_VERSION"
  github.com/google/go-containerregistry/cmd/crane@v0.22.1
)

# aws-sam-cli requires a cfn-lint that has no build for Python 3.15.
python_version="$(<"$root/.python-version")"
# pyenv reads .python-version only inside the checkout, and $TOWPATH_PEERS may be outside it.
export PYENV_VERSION="$python_version"
python="python$python_version"

expected_checksum="$(cat "$0" "$root/infra/renderer-versions.env" "$root/.python-version" | cksum)"
peers="${TOWPATH_PEERS:?set TOWPATH_PEERS to the installation directory}"
if [[ -f "$peers/installed" && "$(<"$peers/installed")" == "$expected_checksum" ]]; then
  exit 0
fi
for tool in apt-get go micromamba npm openssl "$python"; do
  command -v "$tool" >/dev/null || { echo "$tool is not on PATH; install it and retry" >&2; exit 1; }
done
rm -rf "${peers:?}/bin"
mkdir -p "$peers/bin"
cd "$peers"

link_programs() {
  local directory="$1"
  shift
  for program; do ln -sf "$PWD/$directory/$program" bin/; done
}

rm -rf conda
micromamba create --quiet --yes --prefix "$PWD/conda" --override-channels -c conda-forge "${CONDA[@]}"
link_programs conda/bin gitea shellcheck tofu

"$python" -m venv --clear venv
venv/bin/pip install --quiet "${PYPI[@]}"
link_programs venv/bin aws cfn-lint moto_server

# SAM pins other versions of botocore and cfn-lint.
"$python" -m venv --clear sam
sam/bin/pip install --quiet "$SAM"
link_programs sam/bin sam

npm install --silent --prefix "$PWD" --ignore-scripts --no-audit --no-fund "${NPM[@]}" "${SCRIPT_CHECKS[@]}"
link_programs node_modules/.bin eslint tsc

for package in "${GO[@]}"; do
  CGO_ENABLED=0 GOBIN="$PWD/bin" go install \
    -ldflags "-s -w -X helm.sh/helm/v4/internal/version.version=$HELM_VERSION" "$package"
done

# Unpacked, not installed: the package would start a registry on every interface.
if ! command -v docker-registry >/dev/null; then
  if ((EUID == 0)); then apt-get update -qq; fi
  apt-get download -qq docker-registry
  dpkg-deb --extract docker-registry_*.deb debian
  rm docker-registry_*.deb
  link_programs debian/usr/bin docker-registry
fi

# Chromium needs too many system libraries to be unpacked here.
if ! command -v chromedriver >/dev/null; then
  ((EUID == 0)) || { echo "install chromium and chromium-driver, then run this again" >&2; exit 1; }
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium chromium-driver >/dev/null
fi

echo "$expected_checksum" >installed
