# A new image is promoted to test automatically, to stage once test is healthy, to prod manually.
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: shop, name: test}
spec:
  subscriptions:
    repos:
      images:
        - repoURL: ghcr.io/acme/api
          semverConstraint: ^1.0.0
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: main
        kustomize:
          images:
            - {image: ghcr.io/acme/api, path: env/test}
    argoCDAppUpdates:
      - {appName: shop-test, appNamespace: argocd}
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
kind: Environment
metadata: {namespace: shop, name: prod}
spec:
  subscriptions:
    upstreamEnvs:
      - name: stage
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: main
        kustomize:
          images:
            - {image: ghcr.io/acme/api, path: env/prod}
    argoCDAppUpdates:
      - {appName: shop-prod, appNamespace: argocd}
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
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: shop, name: prod}
environment: prod
authorizedPromoters:
  - {subjectType: Role, name: release-managers}
