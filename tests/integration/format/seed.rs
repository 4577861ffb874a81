//! Loads `input/seed.yaml` into the fakes, for the generator.

use std::collections::BTreeMap;

use fakes::argocd::{App, build_git_source};
use serde::Deserialize;
use serde_json::Value;

use super::{fakes::Fakes, fixture::Fixture};

#[derive(Deserialize)]
struct Seed {
    kustomizations: BTreeMap<String, Vec<String>>,
    files: BTreeMap<String, BTreeMap<String, String>>,
    applications: BTreeMap<String, Application>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Application {
    repository: String,
    environment: String,
    chart_source: Option<Value>,
}

pub fn seed_fakes(fakes: &Fakes, fixture: &Fixture) {
    let text = fakes.expand_placeholders(&fixture.read_file("input/seed.yaml"));
    let mut seed: Seed = serde_saphyr::from_str(&text).unwrap();
    for (repository, names) in seed.kustomizations {
        for name in names {
            // The namespace follows the digest, so that a fault can match one release of one application.
            let text = format!("kind: Kustomization\nimages: []\nnamespace: {name}\n");
            let files = seed.files.entry(repository.clone()).or_default();
            files.insert(format!("env/{name}/kustomization.yaml"), text);
        }
    }
    for (repository, files) in &seed.files {
        let files: Vec<_> = files.iter().map(|(path, text)| (&**path, &**text)).collect();
        fakes.repositories[&**repository].commit("main", "Initial commit", &files);
    }
    fakes.repositories["acme/source"].create_tag("v1.0.0", "main");

    for (name, application) in seed.applications {
        let repo_url = fakes.repositories[&*application.repository].url();
        let source = build_git_source(&repo_url, "main", &format!("env/{name}"));
        let name = format!("argocd/{name}");
        let app = match application.chart_source {
            Some(chart_source) => App::with_sources(&name, [source, chart_source]),
            None => App::new(&name, source),
        };
        fakes.argocd.add_deployed_app(app.authorize(&application.environment));
    }
}
