"""Coarsens meshes for videos. Software GL pays for each triangle, and most of a CAD model's are under a pixel."""

import fast_simplification
import mujoco
import numpy as np

from longrein_training.rendering.camera import groups_of_geoms, shown_groups

_TRIANGLES = 24_000  # For all meshes of a frame together.
_FEWEST = 200  # The triangles that any one mesh keeps.


def coarsen_meshes(model: mujoco.MjModel) -> None:
    """Reduce a model's meshes in place, after which it can be drawn but not simulated.

    Textured meshes stay whole, as their seams would tear.
    """
    is_mesh = model.geom_type == mujoco.mjtGeom.mjGEOM_MESH.value
    is_shown = shown_groups(model)[groups_of_geoms(model)].astype(bool)
    geoms = np.flatnonzero(is_mesh & is_shown).tolist()
    meshes, radii = model.geom_dataid[geoms], model.geom_rbound[geoms]
    if model.mesh_facenum[meshes].sum() <= _TRIANGLES:
        return
    textured = {mesh for geom, mesh in zip(geoms, meshes, strict=True) if _is_textured(model, geom)}
    for mesh, radius in dict(zip(meshes, radii, strict=True)).items():
        triangles = max(_FEWEST, int(_TRIANGLES * radius / radii.sum()))
        if model.mesh_facenum[mesh] > triangles and mesh not in textured:
            _coarsen(model, mesh, triangles)


def _is_textured(model: mujoco.MjModel, geom: int) -> bool:
    material, has_coordinates = model.geom_matid[geom], model.mesh_texcoordnum[model.geom_dataid[geom]] > 0
    return bool(has_coordinates and material >= 0 and (model.mat_texid[material] >= 0).any())


def _coarsen(model: mujoco.MjModel, mesh: int, triangles: int) -> None:
    """Simplify one mesh, and write the result over the first of its own rows."""
    vertex_rows = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    normal_rows = model.mesh_normal[model.mesh_normaladr[mesh] :][: model.mesh_normalnum[mesh]]
    first_face = model.mesh_faceadr[mesh]
    # An OBJ file repeats vertices along its creases, where the surface would come apart.
    vertices, merged = np.unique(vertex_rows, axis=0, return_inverse=True)
    faces = merged[model.mesh_face[first_face:][: model.mesh_facenum[mesh]]]
    scale = 1 / np.abs(vertices).max()  # The library's thresholds are absolute.
    vertices, faces = fast_simplification.simplify(vertices * scale, faces, target_count=triangles)
    if not len(faces) or len(vertices) > len(normal_rows):
        return
    a, b, c = vertices[faces.T]
    normals = np.zeros_like(vertices)
    np.add.at(normals, faces, np.cross(b - a, c - a)[:, None])
    vertex_rows[: len(vertices)] = vertices / scale
    normal_rows[: len(vertices)] = normals / (np.linalg.norm(normals, axis=1, keepdims=True) + 1e-30)
    model.mesh_face[first_face:][: len(faces)] = model.mesh_facenormal[first_face:][: len(faces)] = faces
    model.mesh_facenum[mesh] = len(faces)
