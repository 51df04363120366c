//! Larger operations equal the smaller ones that they are made of.

use super::*;

/// Runs a group whose experts take the given rows of `x`, and each expert alone.
fn assert_group(fixture: &mut Fixture, shape: (usize, usize), rows: &[usize], x: &[f32]) {
    let mlps = fixture.mlps(rows.len(), 1, shape);
    let members: Vec<_> = mlps.iter().map(Mlp::expert).zip(rows.iter().copied()).collect();
    let mut want = Vec::new();
    for (mlp, rows) in mlps.iter().zip(rows) {
        want.extend(mlp.apply(&x[want.len()..][..rows * shape.0]));
    }
    assert_same(&output(x.len(), |y| expert_group(&members, x.into(), y)).unwrap(), &want);
}

#[test]
fn a_group_equals_its_experts_one_by_one() {
    check(100, ((1..24usize, 1..24usize), vec(1..5usize, 1..=64)), |fixture, (shape, rows)| {
        let x = fixture.floats(rows.iter().sum::<usize>() * shape.0);
        assert_group(fixture, shape, &rows, &x);
    });
}

#[test]
fn a_group_on_copies_of_one_token_equals_its_experts() {
    check(50, ((1..24usize, 1..24usize), 1..=64usize), |fixture, (shape, count)| {
        let x = fixture.floats(shape.0).repeat(count);
        assert_group(fixture, shape, &vec![1; count], &x);
    });
}

#[test]
fn a_group_equals_its_experts_across_chunks() {
    check(4, (200..600usize, vec(1..100usize, 5..12)), |fixture, (width, shares)| {
        let unit = (MANY_CHUNKS_FLOATS / width).div_ceil(shares.iter().sum());
        let rows: Vec<_> = shares.iter().map(|share| share * unit).collect();
        let x = fixture.floats(rows.iter().sum::<usize>() * width);
        assert_group(fixture, (width, 2), &rows, &x);
    });
}

/// Compares a routed layer with the weighted sum of its experts, run one pick at a time.
fn assert_layer(fixture: &mut Fixture, mlps: &[Mlp], ids: &[i32], top_k: usize) {
    let (width, tokens) = (mlps[0].expert().width(), ids.len() / top_k);
    let (x, weights) = (fixture.floats(tokens * width), fixture.floats(ids.len()));
    let mut want = vec![0.0; x.len()];
    for (pick, &id) in ids.iter().enumerate().filter(|&(_, &id)| id >= 0) {
        let start = pick / top_k * width;
        let term = mlps[id as usize].apply(&x[start..][..width]);
        for (sum, value) in want[start..].iter_mut().zip(term) {
            *sum += f64::from(weights[pick]) * f64::from(value);
        }
    }
    let table: Vec<_> = mlps.iter().map(|mlp| Some(mlp.expert())).chain([None]).collect();
    let routing = Routing { ids, weights: &weights, top_k };
    assert_near(&output(x.len(), |y| moe(&table, routing, input(&x), y, tokens)).unwrap(), &want);
}

/// Picks among `count` experts and the skip, with repeats.
fn random_ids(fixture: &mut Fixture, picks: usize, count: usize) -> Vec<i32> {
    (0..picks).map(|_| fixture.below(count + 1) as i32 - 1).collect()
}

#[test]
fn a_layer_equals_the_weighted_sum() {
    let cases = ((4..24usize, 1..24usize), 1..10usize, 1..=3usize, 1..10usize, 1..6usize);
    check(300, cases, |fixture, (shape, count, devices, tokens, top_k)| {
        let mlps = fixture.mlps(count, devices, shape);
        let ids = random_ids(fixture, tokens * top_k, count);
        assert_layer(fixture, &mlps, &ids, top_k);
    });
}

#[test]
fn a_layer_routes_to_more_experts_than_a_group_holds() {
    check(20, (65..150usize, 1..=3usize, any::<bool>()), |fixture, (each, devices, one_token)| {
        let count = each * devices;
        let mlps = fixture.mlps(count, devices, (9, 5));
        let mut ids = random_ids(fixture, count, count);
        ids.extend((0..count as i32).rev());
        assert_layer(fixture, &mlps, &ids, if one_token { ids.len() } else { 2 });
    });
}

#[test]
fn a_layer_equals_the_weighted_sum_across_chunks() {
    // A layer's chunks are bounded by picks and not by bytes.
    const PICKS: usize = 150_000;
    for devices in [1, 3] {
        check(2, 1..9usize, |fixture, top_k| {
            let mlps = fixture.mlps(5, devices, (4, 2));
            let ids = random_ids(fixture, PICKS.next_multiple_of(top_k), mlps.len());
            assert_layer(fixture, &mlps, &ids, top_k);
        });
    }
}

fn assert_causal(fixture: &mut Fixture, dims: [usize; 5], earlier: usize, queries: usize) {
    let context = Context::new(fixture, dims, earlier + queries);
    let q = fixture.floats(queries * context.widths().0);
    let singles = q.chunks(context.widths().0).zip(earlier + 1..);
    let want: Vec<_> = singles.flat_map(|(q, tokens)| context.attend(q, tokens)).collect();
    assert_same(&context.attend(&q, earlier + queries), &want);
}

#[test]
fn a_causal_batch_equals_single_queries() {
    let cases = (proptest::array::uniform5(1..10usize), 0..20usize, 1..12usize);
    check(200, cases, |fixture, (dims, earlier, queries)| {
        assert_causal(fixture, dims, earlier, queries);
    });
}

#[test]
fn a_causal_batch_equals_single_queries_across_chunks() {
    check(3, (0..20usize, 270..330usize), |fixture, (earlier, queries)| {
        // Wide results make many chunks out of few queries.
        let value = MANY_CHUNKS_FLOATS / 256;
        assert_causal(fixture, [1, 3, 2, value, 2], earlier, queries);
    });
}
