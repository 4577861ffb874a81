# The migrations from the platform team's repository are deployed first. Once they are healthy, the
# tenants are deployed two at a time. An unhealthy tenant stops the rollout.
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: shop, name: prod}
spec:
  subscriptions:
    repos:
      images:
        - repoURL: ghcr.io/acme/api
  promotionMechanisms:
    prereqs:
      gitRepoUpdates:
        - repoURL: https://github.com/acme/platform.git
          writeBranch: main
          kustomize:
            images:
              - {image: ghcr.io/acme/api, path: migrations}
      argoCDAppUpdates:
        - {appName: shop-migrations, appNamespace: argocd}
    instanced:
      instances: [amber, birch, cedar, dune, elm]
      maxParallel: 2
      gitRepoUpdates:
        - repoURL: https://github.com/acme/config.git
          writeBranch: main
          kustomize:
            images:
              - {image: ghcr.io/acme/api, path: "tenants/{instance}"}
      argoCDAppUpdates:
        - {appName: "shop-{instance}", appNamespace: argocd}
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: shop, name: prod}
environment: prod
enableAutoPromotion: true
