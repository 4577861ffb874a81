//! Encodes requests and parses responses of Git protocol versions 2 and 0. No I/O.

use std::collections::{BTreeMap, HashSet};

use crate::{
    clients::{
        git::object::{Oid, build_malformed_error, build_sha256_unsupported_error},
        http::USER_AGENT,
    },
    model::OperationError,
};

const FLUSH: &str = "0000";
const DELIMITER: &str = "0001";
/// A parsed packet or capability uses more memory than its encoding. Real responses have fewer.
const MAX_PACKETS: usize = 1_000_000;
const MAX_CAPABILITIES: usize = 1000;

fn encode_pkt_line(text: impl AsRef<str>) -> String {
    format!("{:04x}{}\n", text.as_ref().len() + 5, text.as_ref())
}

/// Returns the packet payloads of a response. A response without a final flush is truncated.
fn parse_packets(mut body: &[u8]) -> Result<Vec<&[u8]>, OperationError> {
    let mut packets = Vec::new();
    let mut is_complete = false;
    while !body.is_empty() {
        let digits = body.split_off(..4).and_then(|digits| str::from_utf8(digits).ok());
        match digits.and_then(|digits| usize::from_str_radix(digits, 16).ok()) {
            Some(marker @ 0..=2) => is_complete = marker != 1,
            Some(length @ 4..) => {
                let packet = body
                    .split_off(..length - 4)
                    .ok_or_else(|| build_malformed_error("response"))?;
                if let Some(server_message) =
                    packet.strip_prefix(b"ERR ").or(packet.strip_prefix(b"\x03"))
                {
                    return Err(OperationError::transient(format!(
                        "{SERVER_ERROR_PREFIX}{}",
                        to_single_line(server_message)
                    )));
                }
                if packets.len() == MAX_PACKETS {
                    let reason =
                        format!("the Git server's response has over {MAX_PACKETS} packets");
                    return Err(OperationError::transient(reason));
                }
                packets.push(packet);
                is_complete = false;
            }
            _ => return Err(build_malformed_error("response")),
        }
    }
    if is_complete { Ok(packets) } else { Err(build_malformed_error("response")) }
}

const SERVER_ERROR_PREFIX: &str = "the Git server returned an error: ";

/// Whether `error` was sent by the server and contains one of `patterns`.
pub fn is_server_error_matching(error: &OperationError, patterns: &[&str]) -> bool {
    let server_message = error.message.strip_prefix(SERVER_ERROR_PREFIX).unwrap_or_default();
    patterns.iter().any(|pattern| server_message.contains(pattern))
}

/// Sanitizes and truncates server output for a status or a log.
pub fn to_single_line(words: &[u8]) -> String {
    let text = String::from_utf8_lossy(words);
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    words.filter(|word| !word.is_empty()).take(300).collect::<Vec<_>>().join(" ")
}

/// Skips packets that are not UTF-8, as a user cannot configure a ref with such a name.
fn decode_text_lines<'a>(packets: &[&'a [u8]]) -> impl Iterator<Item = &'a str> {
    let texts = packets.iter().filter_map(|packet| str::from_utf8(packet).ok());
    texts.map(|text| text.trim_end_matches('\n'))
}

/// Returns the stream `band_number` of a multiplexed side-band response.
fn extract_side_band(packets: &[&[u8]], band_number: u8) -> Vec<u8> {
    packets
        .iter()
        .filter_map(|packet| packet.strip_prefix(&[band_number]))
        .collect::<Vec<_>>()
        .concat()
}

/// Refs by full name, with tags peeled.
#[derive(Debug, Default)]
pub struct RefListing {
    pub refs: BTreeMap<String, Oid>,
    /// The ref that `HEAD` points to.
    pub head: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Capabilities {
    pub v2: bool,
    advertised: HashSet<String>,
}

impl Capabilities {
    pub fn supports_filter(&self) -> bool {
        self.advertised.contains("filter")
    }
}

/// Only a protocol version 0 server lists its refs in the advertisement.
pub fn parse_advertisement(body: &[u8]) -> Result<(Capabilities, RefListing), OperationError> {
    let mut capabilities = Capabilities::default();
    let mut listing = RefListing::default();
    for text in decode_text_lines(&parse_packets(body)?) {
        let advertised = match text {
            _ if text.starts_with('#') || text == "version 1" => "",
            "version 2" => {
                capabilities.v2 = true;
                ""
            }
            _ if capabilities.v2 => text.trim_prefix("fetch="),
            _ => {
                let (entry, advertised) = text.split_once('\0').unwrap_or((text, ""));
                let (id, name) =
                    entry.split_once(' ').ok_or_else(|| build_malformed_error("list of refs"))?;
                // A peeled tag follows the tag, and so replaces it.
                if id != "shallow" {
                    listing.refs.insert(name.trim_end_matches("^{}").into(), Oid::from_hex(id)?);
                }
                advertised
            }
        };
        let remaining_capacity = MAX_CAPABILITIES - capabilities.advertised.len();
        capabilities
            .advertised
            .extend(advertised.split(' ').take(remaining_capacity).map(str::to_owned));
    }
    if capabilities.advertised.contains("object-format=sha256") {
        return Err(build_sha256_unsupported_error());
    }
    let head = capabilities.advertised.iter().find_map(|word| word.strip_prefix("symref=HEAD:"));
    listing.head = head.map(str::to_owned);
    Ok((capabilities, listing))
}

fn encode_command(name: &str, arguments: impl Iterator<Item = String>) -> String {
    let arguments: String = arguments.map(encode_pkt_line).collect();
    format!("{}{DELIMITER}{arguments}{FLUSH}", encode_pkt_line(format!("command={name}")))
}

pub fn encode_list_request(prefixes: &[String]) -> String {
    let prefixes = prefixes.iter().map(|prefix| format!("ref-prefix {prefix}"));
    encode_command("ls-refs", ["peel".to_owned(), "symrefs".to_owned()].into_iter().chain(prefixes))
}

pub fn parse_listing(body: &[u8]) -> Result<RefListing, OperationError> {
    let mut listing = RefListing::default();
    for text in decode_text_lines(&parse_packets(body)?) {
        let fields: Vec<_> = text.split(' ').collect();
        let [id, name, attributes @ ..] = &fields[..] else {
            return Err(build_malformed_error("list of refs"));
        };
        let find_attribute = |key| attributes.iter().find_map(|word| word.strip_prefix(key));
        let id = Oid::from_hex(find_attribute("peeled:").unwrap_or(id))?;
        if let ("HEAD", Some(target)) = (*name, find_attribute("symref-target:")) {
            listing.head = Some(target.to_owned());
            listing.refs.insert(target.to_owned(), id);
        }
        listing.refs.insert((*name).to_owned(), id);
    }
    Ok(listing)
}

/// A pack filter, from narrowest to widest. Objects requested by ID are always sent. If a server
/// rejects a filter, the next one returns a superset of its objects.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default)]
pub enum ObjectFilter {
    #[default]
    RootTreeOnly,
    CommitsOnly,
    NoBlobs,
    Unfiltered,
}

impl ObjectFilter {
    fn to_filter_spec(self) -> Option<&'static str> {
        match self {
            Self::RootTreeOnly => Some("tree:1"),
            Self::CommitsOnly => Some("tree:0"),
            Self::NoBlobs => Some("blob:none"),
            Self::Unfiltered => None,
        }
    }

    pub fn get_fallback(self) -> Option<Self> {
        [Self::CommitsOnly, Self::NoBlobs, Self::Unfiltered].into_iter().find(|&next| next > self)
    }
}

#[derive(Debug, Clone)]
pub struct FetchRequest {
    pub wants: Vec<Oid>,
    /// Omits all objects reachable from this commit.
    pub have: Option<Oid>,
    /// How many generations of commits to send.
    pub depth: Option<usize>,
    pub filter: ObjectFilter,
}

pub fn encode_fetch_request(fetch: &FetchRequest, server: &Capabilities) -> String {
    let mut wants: Vec<_> = fetch.wants.iter().map(|id| format!("want {id}")).collect();
    let depth = fetch.depth.map(|depth| format!("deepen {depth}"));
    let limits =
        depth.into_iter().chain(fetch.filter.to_filter_spec().map(|spec| format!("filter {spec}")));
    let final_lines =
        fetch.have.map(|id| format!("have {id}")).into_iter().chain(["done".to_owned()]);
    if server.v2 {
        let options = ["ofs-delta", "no-progress"].map(str::to_owned);
        return encode_command(
            "fetch",
            options.into_iter().chain(wants).chain(limits).chain(final_lines),
        );
    }
    let options =
        ["multi_ack_detailed", "side-band-64k", "ofs-delta", "no-progress", "shallow", "filter"];
    if let Some(first) = wants.first_mut() {
        let supported = options.into_iter().filter(|&option| server.advertised.contains(option));
        first.extend(supported.flat_map(|option| [" ", option]));
    }
    let wants: String = wants.into_iter().chain(limits).map(encode_pkt_line).collect();
    format!("{wants}{FLUSH}{}", final_lines.map(encode_pkt_line).collect::<String>())
}

/// Returns the pack, and the commits whose parents were omitted by the depth limit.
pub fn parse_fetch_response(body: &[u8]) -> Result<(Vec<u8>, HashSet<Oid>), OperationError> {
    let packets = parse_packets(body)?;
    let shallow = packets.iter().filter_map(|packet| packet.strip_prefix(b"shallow "));
    let shallow = shallow.map(|id| Oid::from_hex(id.trim_ascii_end())).collect::<Result<_, _>>()?;
    Ok((extract_side_band(&packets, 1), shallow))
}

/// Updates ref `name` from `old_id` to `new_id`. The server rejects it if the ref is not `old_id`.
pub fn encode_push_request(name: &str, old_id: Oid, new_id: Oid, pack: &[u8]) -> Vec<u8> {
    let options = format!("report-status side-band-64k quiet agent={USER_AGENT}");
    [
        encode_pkt_line(format!("{old_id} {new_id} {name}\0 {options}")).as_bytes(),
        FLUSH.as_bytes(),
        pack,
    ]
    .concat()
}

#[derive(Debug, PartialEq, Eq)]
pub enum PushReport {
    Accepted,
    /// The server's reason, followed by any hook output.
    Rejected(String),
}

pub fn parse_report(body: &[u8], name: &str) -> Result<PushReport, OperationError> {
    let outer = parse_packets(body)?;
    let inner = extract_side_band(&outer, 1);
    let hook_output = to_single_line(&extract_side_band(&outer, 2));
    let report = if inner.is_empty() { outer } else { parse_packets(&inner)? };
    let append_hook_output =
        |reason: &str| match (to_single_line(reason.as_bytes()), hook_output.as_str()) {
            (reason, "") => reason,
            (reason, hook_output) => format!("{reason}: {hook_output}"),
        };
    for text in decode_text_lines(&report) {
        match text.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["ok", updated_ref] if updated_ref == name => return Ok(PushReport::Accepted),
            ["ng", updated_ref, reason] if updated_ref == name => {
                return Ok(PushReport::Rejected(append_hook_output(reason)));
            }
            _ => {}
        }
    }
    Err(build_malformed_error("push response"))
}
