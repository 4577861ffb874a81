//! Input that exceeds a limit in docs/reference/limits.md is rejected with an error that names the
//! limit, and the built `towpath serve` stays under 256 MB of memory.

use std::{convert::Infallible, fs};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::Request,
    response::Response,
};
use fakes::{Server, git::GitServer, installation::Installation, registry::Registry};
use futures::{future::join_all, stream};
use serde_json::json;

use crate::processes::{
    ProcessGuard, build_auto_environment, build_resource, build_webhook_request, start_server,
};

const MAX_RESIDENT_KB: u64 = 250_000;
const MIB: usize = 1 << 20;

/// Checks the peak resident memory (`VmHWM`) of `serve`, then kills the process.
fn assert_peak_memory_within_limit(mut towpath: Installation, case: &str) {
    let serve = ProcessGuard(towpath.take_serve_process());
    let status = fs::read_to_string(format!("/proc/{}/status", serve.0.id())).unwrap();
    let peak_kb = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1).unwrap();
    println!("{peak_kb:>7} kB  {case}");
    assert!(
        peak_kb.parse::<u64>().unwrap() < MAX_RESIDENT_KB,
        "{case}: peak memory was {peak_kb} kB"
    );
}

fn build_infinite_body() -> Body {
    Body::from_stream(stream::repeat(Ok::<_, Infallible>(Bytes::from(vec![b' '; 1 << 16]))))
}

/// Returns `prefix`, repeated `filler` and `suffix`, slightly under `byte_count` bytes in total.
fn build_padded_text(prefix: &str, filler: &str, suffix: &str, byte_count: usize) -> String {
    format!("{prefix}{}{suffix}", filler.repeat((byte_count - 1000) / filler.len()))
}

fn build_alias_bomb() -> String {
    let format_level = |index: usize| {
        format!("a{index}: &a{index} [{}]\n", format!("*a{}, ", index - 1).repeat(9))
    };
    format!("a0: &a0 text\n{}", (1..20).map(format_level).collect::<String>())
}

fn build_nested_yaml(depth: usize) -> String {
    format!("a: {}{}\n", "[".repeat(depth), "]".repeat(depth))
}

/// Builds an environment that syncs an Argo CD application with the same `name`.
fn build_environment(name: &str, repos: &str) -> String {
    let mechanisms = format!("promotionMechanisms: {{argoCDAppUpdates: [{{appName: {name}}}]}}");
    build_resource(
        "Environment",
        name,
        &format!("spec: {{subscriptions: {{repos: {{{repos}}}}}, {mechanisms}}}"),
    )
}

fn assert_reports_error(
    towpath: Installation,
    manifests: &str,
    case: &str,
    expected_message: &str,
) {
    towpath.apply_manifests(manifests);
    let get_error = |towpath: &Installation| towpath.get_status("shop/test")["error"].take();
    towpath.wait_until(case, |towpath| get_error(towpath).is_string());
    assert!(
        get_error(&towpath).to_string().contains(expected_message),
        "{case}: {}",
        get_error(&towpath)
    );
    assert_peak_memory_within_limit(towpath, case);
}

#[tokio::test(flavor = "multi_thread")]
async fn enforces_webhook_body_limits() {
    let towpath = start_server(&[]);
    let url = towpath.get_webhook_url("ci");
    let post = async |body: Bytes| {
        let response = build_webhook_request(&url).body(body).send().await?;
        Ok::<_, reqwest::Error>((response.status().as_u16(), response.text().await?))
    };
    // Only Content-Length is sent, because the server rejects the request before reading the body.
    let oversized_request = build_webhook_request(&url).header("content-length", 4 * MIB + 1);
    let pending_body = reqwest::Body::wrap_stream(stream::pending::<Result<Bytes, Infallible>>());
    let response = oversized_request.body(pending_body).send().await.unwrap();
    assert_eq!(response.status(), 413);
    assert!(response.text().await.unwrap().contains("over 4 MiB"));
    assert_eq!(post("[".repeat(MIB).into()).await.unwrap().0, 400);

    let max_size_body = Bytes::from(build_padded_text("{", "\"\":\"\",", "}", 4 * MIB));
    let responses = join_all((0..100).map(|_| post(max_size_body.clone()))).await;
    assert!(responses.iter().flatten().all(|(status, _)| [400, 503].contains(status)));
    assert_eq!(post(max_size_body).await.unwrap().0, 400);
    assert_peak_memory_within_limit(towpath, "100 bodies of 4 MiB at once");
}

#[test]
fn enforces_manifest_limits() {
    let image = |fields: &str| format!("{{repoURL: '127.0.0.1:1/api', {fields}}}");
    let build_with_fields =
        |fields: &str| build_environment("test", &format!("images: [{}]", image(fields)));
    let images: Vec<_> =
        (0..21).map(|index| image("").replace("api", &format!("a{index}"))).collect();
    let environments = (0..10_001)
        .map(|index| build_environment(&format!("e{index}"), &format!("images: [{}]", image(""))));
    for (case, text, expected_message) in [
        ("input", "#".repeat(5 * MIB + 1), "5 MB"),
        ("values", build_padded_text("a: [", "0,", "]", 5 * MIB), "a million values"),
        ("aliases", build_alias_bomb(), "with aliases expanded"),
        ("depth", build_nested_yaml(100), "more than 64 levels deep"),
        (
            "resource",
            build_with_fields(&format!("ignoreTags: [{}]", "a123456789,".repeat(5000))),
            "48 KB",
        ),
        (
            "regex length",
            build_with_fields(&format!("allowTags: {}", "a".repeat(1025))),
            "1,024 bytes",
        ),
        ("regex size", build_with_fields(r"allowTags: '((\w{100}){100}){100}'"), "size limit"),
        (
            "subscriptions",
            build_environment("test", &format!("images: [{}]", images.join(","))),
            "limit is 20",
        ),
        ("environments", environments.collect(), "limit is 10000"),
    ] {
        let towpath = start_server(&[]);
        towpath.write_file("large.yaml", &text);
        let output = towpath.try_run_command("apply --dry-run -f large.yaml");
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && stderr.contains(expected_message),
            "{case}: {stderr:.500}"
        );
        assert_peak_memory_within_limit(towpath, case);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn enforces_registry_and_git_response_limits() {
    const IMAGE: &str = "images: [{repoURL: 'HOST/api', updateStrategy: Latest}]";
    const CHART: &str = "charts: [{registryURL: 'http://HOST', name: shop}]";
    const GIT: &str = "git: [{repoURL: 'http://HOST/acme/config.git'}]";
    type Case = (&'static str, &'static str, &'static str, u16, fn() -> Body, &'static str);
    #[rustfmt::skip]
    let cases: [Case; 12] = [
        ("a page of tags", IMAGE, "tags/list", 200, build_infinite_body, "limit of 16 MiB"),
        ("tags", IMAGE, "tags/list", 200, || build_padded_text(r#"{"name":"api","tags":["#, "\"a\",", "\"a\"]}", 16 * MIB).into(), "100000 tags"),
        ("a manifest", IMAGE, "manifests", 200, build_infinite_body, "limit of 4 MiB"),
        ("an image's config", IMAGE, "blobs", 200, build_infinite_body, "does not match its digest and size"),
        ("a blob error response", IMAGE, "blobs", 400, build_infinite_body, "400 Bad Request"),
        ("an index", CHART, "index", 200, build_infinite_body, "limit of 64 MiB"),
        ("versions in YAML", CHART, "index", 200, || build_padded_text("apiVersion: v1\nentries:\n  shop:\n", "  - {}\n", "", 64 * MIB).into(), "over 500000"),
        ("versions in JSON", CHART, "index", 200, || build_padded_text(r#"{"entries":{"shop":["#, "{},", "{}]}}", 64 * MIB).into(), "over 500000"),
        ("an index's aliases", CHART, "index", 200, || build_alias_bomb().into(), "not a Helm repository index"),
        ("refs", GIT, "info/refs", 200, build_infinite_body, "limit of 16 MiB"),
        ("packets", GIT, "info/refs", 200, || build_padded_text("", "0005#", "0000", 16 * MIB).into(), "1000000 packets"),
        ("a Git error response", GIT, "info/refs", 400, build_infinite_body, "400 Bad Request"),
    ];
    for (case, repos, path_fragment, status, body, expected_message) in cases {
        let handler = async move |request: Request| {
            let config = json!({"mediaType": "application/vnd.oci.image.config.v1+json", "size": 2, "digest": format!("sha256:{:064}", 0)});
            let (status, body) = match request.uri().path() {
                path if path.contains(path_fragment) => (status, body()),
                path if path.ends_with("tags/list") => {
                    (200, r#"{"name":"api","tags":["a"]}"#.into())
                }
                _ => (
                    200,
                    json!({"schemaVersion": 2, "config": config, "layers": []}).to_string().into(),
                ),
            };
            let media_type = if status == 200 {
                "application/x-git-upload-pack-advertisement"
            } else {
                "text/plain"
            };
            Response::builder()
                .status(status)
                .header("content-type", media_type)
                .body(body)
                .unwrap()
        };
        let server = Server::start(|_| Router::new().fallback(handler)).await;
        let manifests =
            build_environment("test", &repos.replace("HOST", &server.address().to_string()));
        assert_reports_error(start_server(&[]), &manifests, case, expected_message);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn enforces_repository_file_limits() {
    let git = GitServer::start().await;
    let registry = Registry::start().await;
    registry.publish_image("api", "1.0.0");
    let image = registry.get_repo_url("api");
    let mut random = fastrand::Rng::with_seed(1);
    let mut generate_random_text =
        |byte_count| String::from_iter((0..byte_count).map(|_| random.alphanumeric()));
    let generate_padding = |byte_count| "#".repeat(byte_count);
    for (index, (case, texts, expected_message)) in [
        ("a YAML file", vec![generate_padding(8 * MIB + 1)], "8 MiB"),
        ("a YAML file's values", vec![build_padded_text("a: [", "0,", "]", 8 * MIB)], "400000"),
        ("a YAML file's aliases", vec![build_alias_bomb()], "aliases"),
        ("a YAML file's depth", vec![build_nested_yaml(200)], "128"),
        ("a Git object", vec![generate_padding(32 * MIB + 1)], "limit of 32 MiB"),
        (
            "a pack, unpacked",
            (0..3).map(|index| generate_padding(30 * MIB + index)).collect(),
            "limit of 64 MiB",
        ),
        (
            "a pack",
            vec![generate_random_text(29 * MIB), generate_random_text(29 * MIB)],
            "limit of 40 MiB",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let paths: Vec<_> =
            (0..texts.len()).map(|index| format!("e{index}/kustomization.yaml")).collect();
        let files: Vec<_> =
            paths.iter().zip(&texts).map(|(path, text)| (&**path, &**text)).collect();
        let repo = git.create_repo(&format!("acme/config{index}"), &files).url();
        let edits: String = (0..texts.len())
            .map(|index| format!("{{image: '{image}', path: e{index}}},"))
            .collect();
        let spec = format!(
            "subscriptions: {{repos: {{images: [{{repoURL: '{image}'}}]}}}}, promotionMechanisms: \
             {{gitRepoUpdates: [{{repoURL: '{repo}', writeBranch: main, kustomize: {{images: [{edits}]}}}}]}}"
        );
        assert_reports_error(
            start_server(&[]),
            &build_auto_environment("test", &spec),
            case,
            expected_message,
        );
    }
}
