# Extends the quickstart: perf is parallel to stage, and prod-eu requires both and an approval.
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: shop, name: perf}
spec:
  subscriptions:
    upstreamEnvs: [{name: test}]
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: main
        kustomize:
          images:
            - {image: ghcr.io/acme/api, path: env/perf}
    argoCDAppUpdates:
      - {appName: shop-perf, appNamespace: argocd}
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: shop, name: perf}
environment: perf
enableAutoPromotion: true
---
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: shop, name: prod-eu, labels: {region: eu}}
spec:
  subscriptions:
    upstreamEnvs: [{name: stage}, {name: perf}]
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: main
        kustomize:
          images:
            - {image: ghcr.io/acme/api, path: env/prod-eu}
    argoCDAppUpdates:
      - {appName: shop-prod-eu, appNamespace: argocd}
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: shop, name: prod-eu}
environment: prod-eu
enableAutoPromotion: true
upstreams: all
approvals: 1
