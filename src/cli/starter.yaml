# A new image goes to test by itself, and to prod when someone promotes it.
#
# 1. Replace acme's URLs, paths and application names with yours.
# 2. `towpath validate -f FILE` checks the file, and `towpath apply -f FILE` stores it.
# 3. `towpath doctor` tries every URL, path and secret in it, and writes nothing.
#
# For help in an editor, run `towpath schema > towpath.schema.json` and make this the first line,
# without the backquotes: `# yaml-language-server: $schema=towpath.schema.json`

apiVersion: towpath/v1alpha1
kind: Environment
metadata:
  namespace: shop
  name: test
spec:
  # What it follows. Charts and Git repositories can be listed beside the images.
  subscriptions:
    repos:
      images:
        - repoURL: ghcr.io/acme/api
          semverConstraint: ^1.0.0
  # How a release is put in place: first a commit, then a sync.
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: main
        kustomize:
          images:
            - image: ghcr.io/acme/api
              path: env/test # the directory of a kustomization.yaml
    # The application's health is the environment's. It must allow this with the annotation
    # `towpath/authorized-env: shop:test`.
    argoCDAppUpdates:
      - appName: shop-test
        appNamespace: argocd
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata:
  namespace: shop
  name: test
environment: test
enableAutoPromotion: true
---
apiVersion: towpath/v1alpha1
kind: Environment
metadata:
  namespace: shop
  name: prod
  # Freezes, Notifiers and `-l` choose environments by label.
  labels:
    tier: prod
spec:
  # It is offered only what was Healthy in test.
  subscriptions:
    upstreamEnvs:
      - name: test
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: main
        # pullRequest: {} # propose the commit, and wait for its merge
        kustomize:
          images:
            - image: ghcr.io/acme/api
              path: env/prod
    # Annotate it with `towpath/authorized-env: shop:prod`.
    argoCDAppUpdates:
      - appName: shop-prod
        appNamespace: argocd
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata:
  namespace: shop
  name: prod
environment: prod
# Who, besides admins, may run `towpath promote shop/prod --version 1.0.0`.
authorizedPromoters:
  - subjectType: Role
    name: release-managers
# soak: 30m # how long a release must have been Healthy in test
# approvals: 1 # how many others must run `towpath approve`
# autoRollback: true # go back if a new release turns Unhealthy
---
# A secret is named here, never written. `towpath serve` reads {env: NAME} or {file: PATH};
# a stack on AWS reads {secretsManager: STACK/NAME} or {ssm: /STACK/NAME}.
apiVersion: towpath/v1alpha1
kind: Connection
metadata:
  name: git
spec:
  type: git
  url: https://github.com/acme
  authSecret: {env: GIT_TOKEN}
---
apiVersion: towpath/v1alpha1
kind: Connection
metadata:
  name: argocd
spec:
  type: argocd
  url: https://argocd.acme.example
  authSecret: {env: ARGOCD_TOKEN}
---
# Point a GitHub webhook at /hooks/github, and a release starts without waiting for the poll.
# On AWS, a Receiver's secret is named STACK/receivers/NAME.
apiVersion: towpath/v1alpha1
kind: Receiver
metadata:
  name: github
spec:
  sender: github
  secret: {env: WEBHOOK_SECRET}
