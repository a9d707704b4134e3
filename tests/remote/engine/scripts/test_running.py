"""Working on a script while it runs."""

import re


def test_its_globals_and_its_loops_frame_can_be_reached(project):
    project.script(
        """
        limit = 10**9
        def main():
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            optimizer, step = torch.optim.SGD(model.parameters()), 0
            while step < limit:
                model(torch.ones(1)).backward()
                optimizer.step()
                step += 1
            print("ended after", step)
        main()
        """,
        group=True,
    )
    project.run("%spmd_run wait=false s.py")
    said = project.run("%spmd at=step loop_frame.f_locals['step']").text
    assert re.fullmatch(r"\[0-3\] (\d+)\nRan after step \1 on ranks 0-3\.", said.replace(",", ""))
    assert project.run("%spmd at=now 'total' in globals(), limit").text == f"[0-3] (False, {10**9})"
    assert "A script has no magics" in project.fail("%spmd at=now %time limit").error
    project.run("%spmd_pull limit\nassert limit == [10**9] * 4\nlimit = 0\n%spmd_push limit")
    assert re.search(r"\[0-3\] ended after \d+", project.run("%spmd_output").text)
