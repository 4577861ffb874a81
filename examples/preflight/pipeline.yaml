# An operator's manifests are rendered from main to the branch that Argo CD deploys. That branch does
# not change if a CRD change is unsafe, or if Argo CD would reject the sync.
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: platform, name: prod}
spec:
  subscriptions:
    repos:
      git:
        - {repoURL: https://github.com/acme/config.git, branch: main}
  preflight: {}
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: env/prod
        bookkeeper: {syncWaves: byPhase}
    argoCDAppUpdates:
      - {appName: broker-operator, appNamespace: argocd}
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: platform, name: prod}
environment: prod
enableAutoPromotion: true
