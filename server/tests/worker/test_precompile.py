from fake_executor import make_engine
from tgi_server.config.parallel import ParallelLayout
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.worker.precompile import precompile_schedule


def test_each_bucket_is_compiled_by_one_rank_before_all_need_it():
    plan, layout = make_engine()[0].plan, ParallelLayout(data=3)
    calls, cache, compiled = [], set(), [[], [], []]
    for replica in range(layout.data):
        schedule = precompile_schedule(plan, layout.rank_infos(replica)[0])
        calls.append([each for cold in BucketManager(plan).cold for each in (*schedule.get(cold, ()), cold)])
    for turn in range(max(map(len, calls))):  # the ranks run side by side
        for own_calls, own_compiled in zip(calls, compiled, strict=True):
            own_compiled += [bucket for bucket in own_calls[turn : turn + 1] if bucket not in cache]
        cache.update(*compiled)
    assert sorted(bucket for own in compiled for bucket in own) == sorted(plan.buckets.all)
    assert max(map(len, compiled)) - min(map(len, compiled)) <= 1
