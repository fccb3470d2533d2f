//! The numbers of one name over the steps, cut down so that what stands out stays.

use indexmap::IndexMap;
use serde::Serialize;

use super::numbers::LoggedNumber;

/// The most points that a series keeps: more than a terminal has columns.
const POINTS: usize = 512;

/// The numbers of one name.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Series {
    /// The name, such as `loss`.
    pub name: String,
    /// The median of all that are finite.
    pub median: Option<f64>,
    /// At most 512, in the order of the steps. Where one stands for several steps or ranks, it is
    /// the one that stands out most: one that is not finite, or else the farthest from the median.
    pub points: Vec<LoggedNumber>,
}

impl Series {
    /// One for each name. Those with a number that is not finite come first.
    pub(crate) fn all(numbers: &[LoggedNumber]) -> Vec<Self> {
        let mut by_name = IndexMap::<&str, Vec<_>>::new();
        for number in numbers {
            by_name.entry(&number.name).or_default().push(number);
        }
        let mut all = Vec::from_iter(by_name.iter().map(|(name, all)| Self::of(name, all)));
        all.sort_by_key(|series| series.points.iter().all(|point| point.value.is_finite()));
        all
    }

    fn of(name: &str, numbers: &[&LoggedNumber]) -> Self {
        let values = numbers.iter().map(|number| number.value);
        let mut finite = Vec::from_iter(values.filter(|value| value.is_finite()));
        finite.sort_unstable_by(f64::total_cmp);
        let mut series = Self {
            name: name.into(),
            median: finite.get(finite.len().saturating_sub(1) / 2).copied(),
            points: Vec::new(),
        };
        let steps = numbers.chunk_by(|a, b| a.step == b.step);
        let steps = Vec::from_iter(steps.filter_map(|ranks| series.oddest(ranks)));
        series.points = series.thin(&steps, POINTS).into_iter().cloned().collect();
        series
    }

    /// At most `count` of the points.
    #[cfg(feature = "cli")]
    pub(crate) fn thinned(&self, count: usize) -> Vec<&LoggedNumber> {
        self.thin(&Vec::from_iter(&self.points), count)
    }

    fn thin<'a>(&self, points: &[&'a LoggedNumber], count: usize) -> Vec<&'a LoggedNumber> {
        let (len, count) = (points.len(), count.min(points.len()));
        let stretch = |index| &points[index * len / count..(index + 1) * len / count];
        Vec::from_iter((0..count).filter_map(|index| self.oddest(stretch(index))))
    }

    /// The first of those that stand out most.
    fn oddest<'a>(&self, points: &[&'a LoggedNumber]) -> Option<&'a LoggedNumber> {
        let distance = |point: &LoggedNumber| match point.value.is_finite() {
            true => (point.value - self.median.unwrap_or(0.0)).abs(),
            false => f64::INFINITY,
        };
        (points.iter().rev().copied()).max_by(|a, b| distance(a).total_cmp(&distance(b)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_high_the_low_and_the_first_that_is_not_finite() {
        let number = |index: usize| LoggedNumber {
            step: index / 2,
            step_name: String::new(),
            rank: Some(index % 2),
            name: "loss".into(),
            value: match index {
                777 => 9.0,
                5001 => -3.0,
                9002 | 9003 => f64::NAN,
                _ => 1.0,
            },
        };
        let series = Series::all(&Vec::from_iter((0..10_000).map(number))).remove(0);
        assert_eq!((series.median, series.points.len()), (Some(1.0), POINTS));
        let odd = series.points.iter().filter(|point| point.value != 1.0);
        let odd = Vec::from_iter(odd.map(|point| (point.step, point.rank.unwrap())));
        assert_eq!(odd, [(388, 1), (2500, 1), (4501, 0)]);
    }
}
