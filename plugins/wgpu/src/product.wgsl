// A workgroup computes 64 × 64 sums, and each of its threads 4 × 4. A Word is an f32, or four
// bytes along the sum; the host defines it, Sum and times().

struct Shape { rows: u32, columns: u32, depth: u32, tiles: u32 }

@group(0) @binding(0) var<uniform> shape: Shape;
@group(0) @binding(1) var<storage, read> a: array<Word>;
@group(0) @binding(2) var<storage, read> b: array<Word>;
@group(0) @binding(3) var<storage, read_write> c: array<Sum>;

const SIDE = 64u;
const DEPTH = 16u;

// By summed index, then by row or column. The odd pitch spreads the stores over the banks.
var<workgroup> a_tile: array<array<Word, SIDE + 1u>, DEPTH>;
var<workgroup> b_tile: array<array<Word, SIDE + 1u>, DEPTH>;

@compute @workgroup_size(16, 16)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_id) own: vec3<u32>,
) {
    let tile = group.y * groups.x + group.x;
    if tile >= shape.tiles {
        return;
    }
    let down = (shape.rows + SIDE - 1u) / SIDE;
    let across = (shape.columns + SIDE - 1u) / SIDE;
    let batch = tile / (down * across);
    let row = tile / across % down * SIDE;
    let column = tile % across * SIDE;

    var sums: array<vec4<Sum>, 4>;
    for (var start = 0u; start < shape.depth; start += DEPTH) {
        let k = start + own.x;
        for (var lane = own.y; lane < SIDE; lane += 16u) {
            var left = Word(0);
            var right = Word(0);
            if k < shape.depth && row + lane < shape.rows {
                left = a[(batch * shape.rows + row + lane) * shape.depth + k];
            }
            if k < shape.depth && column + lane < shape.columns {
                right = b[(batch * shape.columns + column + lane) * shape.depth + k];
            }
            a_tile[own.x][lane] = left;
            b_tile[own.x][lane] = right;
        }
        workgroupBarrier();
        for (var at = 0u; at < DEPTH; at++) {
            let right = vec4(b_tile[at][own.x], b_tile[at][own.x + 16u], b_tile[at][own.x + 32u], b_tile[at][own.x + 48u]);
            sums[0] += times(a_tile[at][own.y], right);
            sums[1] += times(a_tile[at][own.y + 16u], right);
            sums[2] += times(a_tile[at][own.y + 32u], right);
            sums[3] += times(a_tile[at][own.y + 48u], right);
        }
        workgroupBarrier();
    }
    for (var i = 0u; i < 4u; i++) {
        for (var j = 0u; j < 4u; j++) {
            let place = vec2(row + own.y + 16u * i, column + own.x + 16u * j);
            if place.x < shape.rows && place.y < shape.columns {
                c[(batch * shape.rows + place.x) * shape.columns + place.y] = sums[i][j];
            }
        }
    }
}
