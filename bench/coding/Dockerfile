# Laid out as SWE-bench's images are. `python -m bench.inputs` fills the context.
FROM agentenv/python
COPY conda /opt/miniconda3
COPY environment /opt/miniconda3/envs/testbed
ENV PATH=/opt/miniconda3/bin:$PATH
RUN echo 'source /opt/miniconda3/etc/profile.d/conda.sh && conda activate testbed' >/root/.bashrc; \
    for prefix in /opt/miniconda3 /opt/miniconda3/envs/testbed; do \
        $prefix/bin/python -m compileall -q -j 0 $prefix/lib/python3*/ >/dev/null; \
    done; true
COPY sympy /testbed
WORKDIR /testbed
COPY --chmod=755 <<'END' bin/test
#!/usr/bin/env python
import sys, sympy
sys.exit(not sympy.test(*sys.argv[1:], verbose=True, colors=False, subprocess=False))
END
RUN sed -i 's/p, q = a\*p_1 + p_2/p, q = a*p_1 - p_2/' sympy/ntheory/continued_fraction.py && \
    printf '*.pyc\n*.egg-info\n' >.gitignore && git init -q && git add -A && \
    git -c user.name=bench -c user.email= commit -qm Base && git tag base && git gc -q && \
    bash -lc 'python -m pip install -q -e .'
