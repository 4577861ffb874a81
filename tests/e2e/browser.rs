//! Headless Chromium, driven over WebDriver's HTTP protocol.

use std::{
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Long enough that only a hung test reaches it.
const TIMEOUT: Duration = Duration::from_secs(120);
const ELEMENT_KEY: &str = "element-6066-11e4-a52e-4f735466cecf";
pub const ENTER_KEY: &str = "\u{e007}";

pub struct Browser {
    driver: Child,
    http: reqwest::Client,
    session_url: String,
    profile_directory: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let mut driver = Command::new("chromedriver")
            .arg("--port=0")
            .process_group(0)
            .stdout(Stdio::piped())
            .spawn()
            .expect("chromedriver is on PATH; `make peers` installs it");
        let mut lines = BufReader::new(driver.stdout.take().unwrap()).lines().map_while(Result::ok);
        let port = lines.find_map(|line| {
            Some(line.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned())
        });
        std::thread::spawn(move || lines.count());
        let mut browser = Self {
            driver,
            http: reqwest::Client::builder().no_proxy().build().unwrap(),
            session_url: format!("http://127.0.0.1:{}/session", port.expect("chromedriver starts")),
            profile_directory: TempDir::new().unwrap(),
        };
        let profile = format!("--user-data-dir={}", browser.profile_directory.path().display());
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-dev-shm-usage",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1280,600",
            &profile,
        ];
        flags.extend(geteuid().is_root().then_some("--no-sandbox"));
        let capabilities = json!({"capabilities": {"alwaysMatch": {
            "goog:chromeOptions": {"args": flags},
            "timeouts": {"implicit": TIMEOUT.as_secs() * 1000},
        }}});
        let session = browser.post("", capabilities).await;
        browser.session_url += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    async fn try_post(&self, path: &str, body: Value) -> Result<Value, Value> {
        let request = self.http.post(format!("{}{path}", self.session_url)).json(&body);
        let response = request.send().await.unwrap();
        let is_success = response.status().is_success();
        let value = response.json::<Value>().await.unwrap()["value"].take();
        if is_success { Ok(value) } else { Err(value) }
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        self.try_post(path, body).await.unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub async fn open_url(&self, url: &str) {
        self.post("/url", json!({"url": url})).await;
    }

    /// The value of a JavaScript expression.
    pub async fn evaluate(&self, expression: &str) -> Value {
        let script = json!({"script": format!("return {expression}"), "args": []});
        self.post("/execute/sync", script).await
    }

    async fn find_element(&self, selector: &str) -> String {
        let element =
            self.post("/element", json!({"using": "css selector", "value": selector})).await;
        format!("/element/{}", element[ELEMENT_KEY].as_str().unwrap())
    }

    pub async fn click(&self, selector: &str) {
        self.post(&format!("{}/click", self.find_element(selector).await), json!({})).await;
    }

    pub async fn type_into(&self, selector: &str, text: &str) {
        self.post(&format!("{}/value", self.find_element(selector).await), json!({"text": text}))
            .await;
    }

    /// Waits until an element that matches `selector` contains `text`, without reloading the page.
    pub async fn wait_for_text(&self, selector: &str, text: &str) {
        let script = "return [...document.querySelectorAll(arguments[0])]
            .map(element => element.textContent.replace(/\\s+/g, ' ')).join('\\n')";
        let started_at = Instant::now();
        loop {
            // The script fails during page navigation.
            let request = json!({"script": script, "args": [selector]});
            let observed = self.try_post("/execute/sync", request).await.unwrap_or_default();
            if observed.as_str().is_some_and(|observed| observed.contains(text)) {
                return;
            }
            if started_at.elapsed() > TIMEOUT {
                let page = self.evaluate("document.body.innerText").await;
                panic!(
                    "timed out waiting for {text:?} in {selector}: {}",
                    page.as_str().unwrap_or_default()
                );
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}
