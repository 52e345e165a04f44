"""A real Prometheus scrapes a job. `make test-prometheus` runs this."""

import json
import subprocess
import urllib.parse

from rig import SOURCE, free_port
from scraping import page_at
from training import TrainingTest

RULES = SOURCE / "conf/prometheus/alerts.yaml"


def promtool(*words, page=None):
    done = subprocess.run(["promtool", *words], input=page, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


class TestPrometheus(TrainingTest):
    def test_it_scrapes_a_job_and_every_panel_has_data(self):
        job, server = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.start_under_way(f"cluster.metrics={job}", "cluster.shards=2", "consistency.mode=ssp")
        scrapes = [{"job_name": "first", "scrape_interval": "1s", "static_configs": [{"targets": [job]}]}]
        (self.scratch / "config").write_text(json.dumps({"scrape_configs": scrapes, "rule_files": [str(RULES)]}))
        flags = ("--config.file=config", "--storage.tsdb.path=stored", f"--web.listen-address={server}")
        self.start("prometheus", *flags, stderr=subprocess.DEVNULL)

        def values_of(query):
            answer = page_at(f"{server}/api/v1/query?{urllib.parse.urlencode({'query': query})}")
            return [float(each["value"][1]) for each in json.loads(answer)["data"]["result"]] if answer else []

        self.wait_for(lambda: sum(values_of("count_over_time(paceline_samples_total[1m])")) >= 5)
        assert values_of("min_over_time(up[1m])") == [1]
        assert values_of("rate(paceline_samples_total[1m])")[0] > 0
        for panel in json.loads((RULES.parent / "grafana-dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                values = values_of(target["expr"].replace("$job", "first").replace("$__rate_interval", "5s"))
                print(panel["title"], values)
                assert values, panel["title"]
                assert all(value >= 0 for value in values), panel["title"]
        page = page_at(f"{job}/metrics")
        assert 'paceline_worker_step_seconds_sum{worker="1"}' in page
        assert promtool("check", "metrics", page=page) == ""

    def test_the_alerts_fire_when_they_should(self):
        assert "SUCCESS: 2 rules found" in promtool("check", "rules", RULES)
        series = {
            'paceline_samples_total{job="stalled"}': "0+100x5 500x20",
            'paceline_samples_total{job="training"}': "0+100x25",
            'paceline_samples_total{job="ended"}': "0+100x5 stale",
            'paceline_partitions_without_backup{job="stalled"}': "0x10 1 0x14",
            'paceline_partitions_without_backup{job="training"}': "0x5 1x20",
        }
        firing = ['{alertname="PacelineStalled", job="stalled"}', '{alertname="PacelineWithoutBackup", job="training"}']
        query = 'count by (alertname, job) (ALERTS{alertstate="firing"})'
        checks = [
            {"expr": query, "eval_time": time, "exp_samples": [{"labels": labels, "value": 1} for labels in alerts]}
            for time, alerts in (("8m", []), ("12m", firing))
        ]
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
        (self.scratch / "test").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
        assert "SUCCESS" in promtool("test", "rules", self.scratch / "test")
