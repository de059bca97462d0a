{{- /* The defaults repeat values.yaml, which `helm upgrade --reuse-values` does not read. */}}
{{- $admission := .Values.admission | default dict }}
{{- $mutate := dig "mutate" "auto" $admission | toString }}
{{- $shared := dig "sharedResources" (list "nvidia.com/gpu" "nvidia.com/gpu.shared" "nvidia.com/mig-*") $admission }}
{{- $shared = join "|" $shared | replace "." "[.]" | replace "*" ".*" | printf "name.matches('^(%s)$')" }}
{{- $exempt := dig "exemptNamespaces" (list "kube-system" "kai-resource-reservation" "kai-scale-adjust" "gpu-operator") $admission }}

{{- /* The pods that a policy sees. The list has the operations and the exempt namespaces. */}}
{{- define "gpustat.admission.constraints" -}}
resourceRules:
  - { apiGroups: [""], apiVersions: [v1], resources: [pods], operations: {{ toJson (first .) }} }
{{- with last . }}
namespaceSelector:
  matchExpressions:
    - { key: kubernetes.io/metadata.name, operator: NotIn, values: {{ toJson . }} }
{{- end }}
{{- end }}

{{- /*
The conditions under which a policy applies. The argument tests whether `name` is a shared resource.
They parse nothing, so they cannot fail for a pod without GPUs.
*/}}
{{- define "gpustat.admission.conditions" -}}
- name: asks-for-a-share-or-edits-its-size
  expression: >-
    oldObject != null
    ? ['gpu-memory', 'gpu-fraction', 'gpu-fraction-num-devices'].exists(key,
        object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
    : object.metadata.?annotations.orValue({}).exists(key,
        key == 'gpu-memory' || {{ include "gpustat.admission.isFraction" . }})
      || (object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c,
        c.?resources.?limits.orValue({}).exists(name,
          {{ . }} || name == 'gpustat-svc/gpu-memory'))
# An empty term matches no node.
- name: may-run-on-a-shared-node
  expression: >-
    !{{ include "gpustat.admission.terms" . }}.orValue([{'matchFields': [0]}]).all(term,
      !has(term.matchExpressions) && !has(term.matchFields)
      || term.?matchExpressions.orValue([]).exists(e,
        e.key == 'gpustat-svc/gpu-memory' && e.operator == 'DoesNotExist'))
# A static pod runs whatever happens to its mirror, without which the scheduler would not count it.
- name: is-not-a-mirror-pod
  expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
{{- end }}

{{- /* Whether the annotation `key` asks KAI for a share in a way that these policies cannot size. */}}
{{- define "gpustat.admission.isFraction" -}}
key.matches('^(gpu-fraction|nvidia[.]com/container[.].+[.]gpu-memory[.](request|limit))$')
{{- end }}

{{- /* The pod's required node selector terms, as an optional value. */}}
{{- define "gpustat.admission.terms" -}}
object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms
{{- end }}

{{- /*
The most that a pod holds at one time of the resources whose `name` passes the argument. As in the
scheduler, an init container's share is free again when it ends, unless it is a sidecar.
*/}}
{{- define "gpustat.admission.peak" -}}
variables.stages.map(stage, stage.map(c,
  c.?resources.?limits.orValue({}).filter(name, {{ . }})
    .map(name, quantity(string(c.resources.limits[name])).asInteger()).sum()).sum()).max()
{{- end }}

{{- /* What both policies know of a pod. The argument is that of the conditions. */}}
{{- define "gpustat.admission.variables" -}}
- name: annotations
  expression: object.metadata.?annotations.orValue({})
- name: init
  expression: object.spec.?initContainers.orValue([])
- name: initNames
  expression: variables.init.map(c, string(c.name))
- name: sidecars
  expression: variables.init.filter(c, c.?restartPolicy.orValue('') == 'Always')
# Each list of containers that run at the same time.
- name: stages
  expression: >-
    [object.spec.containers + variables.sidecars] + variables.init.map(c,
      [c] + variables.sidecars.filter(sidecar,
        variables.initNames.indexOf(sidecar.name) < variables.initNames.indexOf(c.name)))
- name: requested
  expression: >-
    {{- include "gpustat.admission.peak" "name == 'gpustat-svc/gpu-memory'" | nindent 4 }}
- name: replicas
  expression: >-
    {{- $isGpu := printf "%s || name.matches('^nvidia[.]com/(gpu|gpu[.]shared|mig-.+)$')" . }}
    {{- include "gpustat.admission.peak" $isGpu | nindent 4 }}
- name: hasSize
  expression: "'gpu-memory' in variables.annotations"
- name: hasFraction
  expression: variables.annotations.exists(key, {{ include "gpustat.admission.isFraction" . }})
- name: isUndeclared
  expression: >-
    !variables.hasSize && !variables.hasFraction && variables.requested == 0
    && 0 < {{ include "gpustat.admission.peak" . | nindent 4 }}
# A bare number is in MiB.
- name: size
  expression: >-
    variables.annotations['gpu-memory'].trim()
    + (variables.annotations['gpu-memory'].trim().matches('^[0-9]+$') ? 'Mi' : '')
- name: sizeIsValid
  expression: >-
    variables.size.matches('^[+]?[0-9.]{1,30}[A-Za-z]{1,2}$') && isQuantity(variables.size)
    && !quantity(variables.size).isLessThan(quantity('1Mi'))
    && quantity(variables.size).isLessThan(quantity('16Ti'))
- name: wholeMib
  expression: int(quantity(variables.size).asApproximateFloat() / 1048576.0)
- name: devices
  expression: variables.annotations[?'gpu-fraction-num-devices'].orValue('1')
- name: devicesAreValid
  expression: variables.devices.matches('^0*[1-9][0-9]{0,3}$')
# The size, rounded up to MiB, for all the pod's devices.
- name: needed
  expression: >-
    (variables.wholeMib
      + (quantity(variables.size).isGreaterThan(quantity(string(variables.wholeMib) + 'Mi')) ? 1 : 0))
    * [int(variables.devices), variables.replicas].max()
{{- end }}

{{- /* The start of an annotation in quotes, in characters that are safe to print. */}}
{{- define "gpustat.admission.quoted" -}}
strings.quote(variables.annotations['{{ . }}'].find('(?s)^.{0,40}').split('')
  .map(c, c.matches('[ -~]') ? c : '?').join(''))
{{- end }}

{{- if $admission.enabled }}
{{- if not (.Values.controller | default dict).advertiseMemory }}
{{- fail "admission.enabled needs controller.advertiseMemory, or no node would have the resource that pods must request." }}
{{- end }}
{{- $name := printf "%s-%s-gpu-memory" .Release.Namespace (include "gpustat.name" .) }}
{{- $metadata := dict "name" $name "labels" (include "gpustat.commonLabels" . | fromJson) }}
{{- $keepOff := "{key: gpustat-svc/gpu-memory, operator: DoesNotExist}" }}
{{- $howToKeepOff := printf "add `affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [%s]}]}}}` to its spec, or that expression to each term that it has" $keepOff }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{ toJson $metadata }}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- include "gpustat.admission.constraints" (list (list "CREATE" "UPDATE") $exempt) | nindent 4 }}
  matchConditions:
    {{- include "gpustat.admission.conditions" $shared | nindent 4 }}
  variables:
    {{- include "gpustat.admission.variables" $shared | nindent 4 }}
  # The user sees the first of these that fails.
  validations:
    - expression: oldObject == null
      message: >-
        The annotations gpu-memory, gpu-fraction and gpu-fraction-num-devices cannot be changed,
        because the pod's request for gpustat-svc/gpu-memory cannot. Create the pod again.
    - expression: "!variables.hasSize || variables.sizeIsValid"
      messageExpression: >-
        'The annotation gpu-memory is ' + {{ include "gpustat.admission.quoted" "gpu-memory" | nindent 8 }}
        + ', which is not a size of GPU memory. Give a number of MiB, or a quantity such as 8Gi.'
    - expression: "!variables.hasSize || variables.devicesAreValid"
      messageExpression: >-
        'The annotation gpu-fraction-num-devices is '
        + {{ include "gpustat.admission.quoted" "gpu-fraction-num-devices" | nindent 8 }}
        + ', which is not a number of GPUs.'
    - expression: "!variables.hasSize || variables.requested == variables.needed"
      messageExpression: >-
        'The pod declares ' + string(variables.needed) + ' MiB of GPU memory in all, but requests '
        + string(variables.requested) + '. Put `gpustat-svc/gpu-memory: ' + string(variables.needed)
        + '` under resources.limits of one container, and of no other.'
    - expression: variables.requested < 16 * 1024 * 1024
      message: gpustat-svc/gpu-memory counts MiB and takes no unit. For 8Gi, write 8192.
    - expression: "!variables.hasFraction || variables.requested > 0"
      message: >-
        The size of a GPU fraction is not known before the pod has a node. Put
        `gpustat-svc/gpu-memory: <MiB>` under resources.limits of one container. Or, to keep the pod
        off nodes with shared GPUs, {{ $howToKeepOff }}.
    - expression: "!variables.isUndeclared"
      message: >-
        The pod requests a GPU, but declares no GPU memory. To share a GPU, put
        `gpustat-svc/gpu-memory: <MiB>` under resources.limits of one container. For a whole GPU,
        {{ $howToKeepOff }}.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ toJson $metadata }}
spec: { policyName: {{ $name }}, validationActions: [Deny] }

{{- $version := "" }}
{{- if eq $mutate "true" }}
{{- $version = semverCompare ">=1.36-0" .Capabilities.KubeVersion.Version | ternary "v1" "v1beta1" }}
{{- end }}
{{- range list "v1beta1" "v1" }}
{{- if $.Capabilities.APIVersions.Has (printf "admissionregistration.k8s.io/%s/MutatingAdmissionPolicy" .) }}
{{- $version = . }}
{{- end }}
{{- end }}
{{- if and $version (ne $mutate "false") }}
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata: {{ toJson $metadata }}
spec:
  # The validating policy refuses whatever this one fails to mend, and says why.
  failurePolicy: Ignore
  # A webhook may add the annotation or the GPU later.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    {{- include "gpustat.admission.constraints" (list (list "CREATE") $exempt) | nindent 4 }}
  matchConditions:
    {{- include "gpustat.admission.conditions" $shared | nindent 4 }}
  variables:
    {{- include "gpustat.admission.variables" $shared | nindent 4 }}
    - name: statesLimit
      expression: >-
        (object.spec.containers + variables.init).exists(c,
          c.?resources.?limits[?'gpustat-svc/gpu-memory'].hasValue())
    - name: terms
      expression: {{ include "gpustat.admission.terms" . }}.orValue([])
  mutations:
    # The API server copies the limit to the request.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.hasSize || variables.statesLimit || !variables.sizeIsValid || !variables.devicesAreValid
          ? []
          : (object.spec.containers[0].?resources.?limits.hasValue()
              ? [] : [JSONPatch{op: 'add', path: '/spec/containers/0/resources/limits', value: {}}])
            + [JSONPatch{
                op: 'add',
                path: '/spec/containers/0/resources/limits/gpustat-svc~1gpu-memory',
                value: string(variables.needed)}]
    {{- $required := "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution" }}
    {{- $expression := "{'key': 'gpustat-svc/gpu-memory', 'operator': 'DoesNotExist'}" }}
    # A pod without terms gets one.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.isUndeclared || size(variables.terms) > 0
          ? []
          : (has(object.spec.affinity) ? [] : [JSONPatch{op: 'add', path: '/spec/affinity', value: {}}])
            + (object.spec.?affinity.?nodeAffinity.hasValue()
              ? [] : [JSONPatch{op: 'add', path: '/spec/affinity/nodeAffinity', value: {}}])
            + [JSONPatch{
                op: 'add',
                path: '{{ $required }}',
                value: {'nodeSelectorTerms': [{'matchExpressions': [{{ $expression }}]}]}}]
    # Any one term lets a pod onto a node, so each needs the expression.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.isUndeclared
          ? []
          : variables.terms.transformList(index, term,
              has(term.matchExpressions)
                ? !term.matchExpressions.exists(e, e == {{ $expression }})
                : has(term.matchFields),
              JSONPatch{
                op: 'add',
                path: '{{ $required }}/nodeSelectorTerms/' + string(index) + '/matchExpressions',
                value: term.?matchExpressions.orValue([]) + [{{ $expression }}]})
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata: {{ toJson $metadata }}
spec: { policyName: {{ $name }} }
{{- end }}
{{- end }}
