# Argo CD reports unknown custom resources as healthy. Here a release is healthy, and is promoted to
# stage, only after the broker reports that it is ready and the workers have rolled out.
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: shop, name: test}
spec:
  subscriptions:
    repos:
      images:
        - repoURL: ghcr.io/acme/api
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: main
        kustomize:
          images:
            - {image: ghcr.io/acme/api, path: env/test}
    argoCDAppUpdates:
      - {appName: shop-test, appNamespace: argocd}
  verification:
    timeout: 10m
    waitFor:
      - appName: shop-test
        apiVersion: acme.example/v1
        kind: Broker
        name: orders
        conditions:
          - {type: Ready, status: "True"}
        fields:
          status.phase: Running|Draining
      - {appName: shop-test, apiVersion: apps/v1, kind: Deployment, name: workers, rollout: true}
---
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: shop, name: stage}
spec:
  subscriptions:
    upstreamEnvs:
      - name: test
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: main
        kustomize:
          images:
            - {image: ghcr.io/acme/api, path: env/stage}
    argoCDAppUpdates:
      - {appName: shop-stage, appNamespace: argocd}
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: shop, name: test}
environment: test
enableAutoPromotion: true
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: shop, name: stage}
environment: stage
enableAutoPromotion: true
