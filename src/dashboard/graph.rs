//! Lays a pipeline out from left to right: a column of sources, then one for each stage.

use std::collections::HashMap;

use serde::Serialize;

use super::pipelines::{Card, Pipeline};

const NODE_WIDTH: usize = 216;
const NODE_HEIGHT: usize = 96;
const COLUMN_WIDTH: usize = NODE_WIDTH + 64;
const ROW_HEIGHT: usize = NODE_HEIGHT + 24;
/// A taller graph is top-aligned, so that the initial viewport is not empty.
const MAX_CENTRED_ROWS: usize = 5;

#[derive(Serialize)]
pub struct Graph<'a> {
    width: usize,
    height: usize,
    node_width: usize,
    node_height: usize,
    nodes: Vec<Node<'a>>,
    /// SVG path data.
    edges: Vec<String>,
}

#[derive(Serialize)]
struct Node<'a> {
    x: usize,
    y: usize,
    name: String,
    /// None for a source.
    card: Option<&'a Card>,
}

fn iter_parents(card: &Card) -> impl Iterator<Item = String> {
    card.sources.iter().cloned().chain(card.upstreams.iter().map(ToString::to_string))
}

pub fn compute_layout(pipeline: &Pipeline) -> Graph<'_> {
    let mut columns: Vec<Vec<(String, Option<&Card>)>> =
        vec![pipeline.sources.iter().map(|source| (source.clone(), None)).collect()];
    for stage in &pipeline.stages {
        columns.push(stage.iter().map(|card| (card.id.to_string(), Some(card))).collect());
    }
    columns.retain(|column| !column.is_empty());
    let row_count = columns.iter().map(Vec::len).max().unwrap_or_default();
    let width = columns.len().saturating_sub(1) * COLUMN_WIDTH + NODE_WIDTH;
    let height = row_count * ROW_HEIGHT;

    let mut positions: HashMap<String, (usize, usize)> = HashMap::new();
    let mut nodes = Vec::new();
    let mut edges = Vec::new();
    for (index, mut column) in columns.into_iter().enumerate() {
        let parent_positions = |card: Option<&Card>| -> Vec<(usize, usize)> {
            card.into_iter()
                .flat_map(iter_parents)
                .filter_map(|parent| positions.get(&parent).copied())
                .collect()
        };
        // Sorted by parent position to reduce edge crossings.
        column
            .sort_by_cached_key(|(_, card)| parent_positions(*card).iter().map(|(_, y)| *y).min());
        let margin = row_count.min(MAX_CENTRED_ROWS).saturating_sub(column.len()) * ROW_HEIGHT / 2;
        let first_index = nodes.len();
        for (row, (name, card)) in column.into_iter().enumerate() {
            let x = index * COLUMN_WIDTH;
            let y = margin + row * ROW_HEIGHT + (ROW_HEIGHT - NODE_HEIGHT) / 2;
            edges.extend(
                parent_positions(card).into_iter().map(|from| format_edge_path(from, (x, y))),
            );
            nodes.push(Node { x, y, name, card });
        }
        positions
            .extend(nodes[first_index..].iter().map(|node| (node.name.clone(), (node.x, node.y))));
    }
    Graph { width, height, node_width: NODE_WIDTH, node_height: NODE_HEIGHT, nodes, edges }
}

fn format_edge_path(from: (usize, usize), to: (usize, usize)) -> String {
    let x1 = from.0 + NODE_WIDTH;
    let y1 = from.1 + NODE_HEIGHT / 2;
    let x2 = to.0;
    let y2 = to.1 + NODE_HEIGHT / 2;
    let curve_offset = (COLUMN_WIDTH - NODE_WIDTH) / 2;
    let start_control_x = x1 + curve_offset;
    let end_control_x = x2 - curve_offset;
    if start_control_x == end_control_x {
        return format!("M{x1} {y1}C{start_control_x} {y1} {end_control_x} {y2} {x2} {y2}");
    }
    // An edge that skips a column is routed through the gap above the row, not behind its nodes.
    let bypass_y = from.1 - (ROW_HEIGHT - NODE_HEIGHT) / 3;
    let bypass_start_x = start_control_x + curve_offset;
    let bypass_end_x = end_control_x - curve_offset;
    format!(
        "M{x1} {y1}C{start_control_x} {y1} {start_control_x} {bypass_y} {bypass_start_x} {bypass_y}H{bypass_end_x}\
         C{end_control_x} {bypass_y} {end_control_x} {y2} {x2} {y2}"
    )
}
